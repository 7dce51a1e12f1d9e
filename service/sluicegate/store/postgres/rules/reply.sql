-- Answers a receive's signal, if that is a request with no answer. The journal's count of changes
-- stays as it is, since no node has a new record to read.
CREATE FUNCTION rules.add_reply(
    task bigint, its_name text, its_number integer, answer text, is_rejection boolean
) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    UPDATE sluicegate.signals SET reply = answer, is_rejected = is_rejection WHERE number = (
        SELECT signal FROM sluicegate.records
        WHERE (seq, name, number) = (task, its_name, its_number)
    ) AND request IS NOT NULL AND reply IS NULL;
    IF FOUND THEN
        UPDATE sluicegate.journals SET size = size + octet_length(answer) WHERE seq = task;
        PERFORM rules.note_news();
    END IF;
END $$;

CREATE FUNCTION rules.reply(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    given record;
    allowed boolean[] := '{}';
BEGIN
    FOR given IN SELECT * FROM jsonb_to_recordset(body -> 'replies') AS each (
        seq bigint, claim integer, name text, number integer, value text, is_rejection boolean
    ) LOOP
        PERFORM rules.add_reply(seq, given.name, given.number, given.value, given.is_rejection)
        FROM sluicegate.live WHERE seq = given.seq AND claim = given.claim AND {IS_CLAIMED};
        allowed := allowed || FOUND;
    END LOOP;
    RETURN to_json(allowed);
END $$;
