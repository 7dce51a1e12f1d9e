CREATE TEMP TABLE expired (seq INTEGER PRIMARY KEY, kind, state);

CREATE TEMP TRIGGER prune INSTEAD OF INSERT ON command WHEN new.rule = 'prune' BEGIN
    INSERT INTO expired SELECT seq, kind, state FROM (
        SELECT seq, kind, state, sum(bytes) OVER (ORDER BY ended_at, seq) - bytes AS bytes_before
        FROM (
            SELECT seq, kind, state, ended_at,
                size + {ATTEMPT_BYTES} * min(attempt - (state = 'Succeeded'), {KEPT_ATTEMPTS})
                    AS bytes
            FROM endings WHERE ended_at <= new.now - json_extract(new.body, '$.retention')
            ORDER BY ended_at LIMIT json_extract(new.body, '$.limit')
        )
    ) WHERE bytes_before < {BYTE_BUDGET};

    DELETE FROM attempts WHERE seq IN (SELECT seq FROM expired);
    DELETE FROM reports WHERE seq IN (SELECT seq FROM expired);
    DELETE FROM endings WHERE seq IN (SELECT seq FROM expired);
    DELETE FROM tasks WHERE seq IN (SELECT seq FROM expired);

    INSERT INTO move SELECT kind, state, NULL, count(*), NULL, NULL FROM expired GROUP BY 1, 2;

    INSERT INTO results SELECT count(*) FROM expired;
    DELETE FROM expired;
END;
