CREATE TEMP TABLE offered_replies (seq, signal, given);

CREATE TEMP TRIGGER reply INSTEAD OF INSERT ON reply_command BEGIN
    INSERT INTO offered_replies SELECT live.seq, (
        SELECT signal FROM records WHERE seq = live.seq
            AND name = json_extract(given.value, '$.name')
            AND number = json_extract(given.value, '$.number')
    ), value
    FROM json_each(new.body, '$.replies') AS given LEFT JOIN live
        ON live.seq = json_extract(value, '$.seq') AND claim = json_extract(value, '$.claim')
            AND node IS NOT NULL;

    INSERT INTO add_reply
    SELECT seq, signal, json_extract(given, '$.value'), json_extract(given, '$.is_rejection')
    FROM offered_replies;

    INSERT INTO results SELECT json_group_array(json(iif(seq IS NULL, 'false', 'true')))
    FROM offered_replies;
    DELETE FROM offered_replies;
END;

-- Answers a signal, if it is a request with no answer. The journal's count of changes stays as it
-- is, since no node has a new record to read.
CREATE TEMP VIEW add_reply (seq, signal, reply, is_rejected) AS SELECT NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER add_reply INSTEAD OF INSERT ON add_reply
WHEN (SELECT request IS NOT NULL AND reply IS NULL FROM signals WHERE number = new.signal) BEGIN
    UPDATE signals SET reply = new.reply, is_rejected = new.is_rejected WHERE number = new.signal;
    UPDATE journals SET size = size + length(CAST(new.reply AS BLOB)) WHERE seq = new.seq;
END;
