-- The first waiting receive of this name whose deadline had not passed at `sent_at`.
CREATE FUNCTION rules.waiting_receive(task bigint, its_name text, sent_at bigint) RETURNS integer
LANGUAGE plpgsql STRICT AS $$
BEGIN
    RETURN (
        SELECT number FROM sluicegate.records
        WHERE seq = task AND name = its_name AND type = 'receive' AND ended_at IS NULL
            AND sent_at <= coalesce(deadline, sent_at)
        ORDER BY number LIMIT 1
    );
END $$;

-- Hands the oldest unread signal of a name to a receive, if one waits for it.
CREATE FUNCTION rules.deliver(task bigint, its_name text, now bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    oldest record;
    receive integer;
BEGIN
    SELECT number, sent_at, value INTO oldest FROM sluicegate.signals
    WHERE seq = task AND name = its_name AND NOT is_read ORDER BY seq, name, number LIMIT 1;
    IF oldest.sent_at > now THEN  -- The clock has stepped back since it was sent.
        oldest.sent_at := now;
    END IF;
    receive := rules.waiting_receive(task, its_name, oldest.sent_at);
    IF receive IS NOT NULL THEN
        UPDATE sluicegate.records SET value = oldest.value, signal = oldest.number
        WHERE (seq, name, number) = (task, its_name, receive);
        UPDATE sluicegate.signals SET is_read = true, value = NULL WHERE number = oldest.number;
        UPDATE sluicegate.journals SET unread = unread - 1 WHERE seq = task;
        PERFORM rules.complete(task, its_name, receive, now);
    END IF;
END $$;

CREATE FUNCTION rules.add_signal(given jsonb, now bigint) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    task bigint := (SELECT seq FROM sluicegate.tasks WHERE id = given ->> 'id');
    earlier_request text;
BEGIN
    IF task IS NULL THEN
        RETURN 'unknown';
    END IF;
    SELECT request INTO earlier_request FROM sluicegate.signals
    WHERE seq = task AND signal_id = given ->> 'signal_id';
    IF FOUND THEN
        RETURN CASE WHEN given ->> 'request' <> coalesce(earlier_request, '')
            THEN 'conflict' ELSE 'duplicate' END;
    ELSIF NOT EXISTS (SELECT FROM sluicegate.live WHERE seq = task) THEN
        RETURN 'ended';
    -- A signal that a receive is waiting for takes no room in the mailbox.
    ELSIF (SELECT unread FROM sluicegate.journals WHERE seq = task) >= {UNREAD_SIGNALS}
        AND rules.waiting_receive(task, given ->> 'name', now) IS NULL
    THEN
        RETURN 'full';
    END IF;

    INSERT INTO sluicegate.signals (seq, name, signal_id, sent_at, value, request)
    VALUES (task, given ->> 'name', given ->> 'signal_id', now, given ->> 'value',
        given ->> 'request');
    PERFORM rules.note_change(task, octet_length(given ->> 'value'));
    UPDATE sluicegate.journals SET unread = unread + 1 WHERE seq = task;
    PERFORM rules.deliver(task, given ->> 'name', now);
    RETURN 'stored';
END $$;

CREATE FUNCTION rules.signal(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN to_json(array(
        SELECT rules.add_signal(value, now) FROM jsonb_array_elements(body -> 'signals')
    ));
END $$;
