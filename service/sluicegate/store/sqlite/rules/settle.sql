-- Takes a task from its node, if it has one, and leaves it in `state`.
CREATE TEMP VIEW set_back (seq, now, state, outcome, cleanup, error, traceback, delay, uses_retry)
AS SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER set_back INSTEAD OF INSERT ON set_back BEGIN
    INSERT INTO attempts (seq, number, started_at, ended_at, outcome, cleanup, error, traceback)
    SELECT seq, attempt, started_at, new.now, new.outcome, new.cleanup, new.error, new.traceback
    FROM live WHERE seq = new.seq AND new.outcome IS NOT NULL;

    DELETE FROM attempts WHERE new.outcome IS NOT NULL AND seq = new.seq
        AND number <= (SELECT attempt FROM live WHERE seq = new.seq) - {KEPT_ATTEMPTS};

    INSERT INTO move SELECT kind, state, new.state, 1,
        iif(new.state = 'Queued' AND new.delay = 0, rank, NULL),
        iif(new.state = 'Queued' AND new.delay = 0, seq, NULL)
    FROM live WHERE seq = new.seq;

    UPDATE live SET
        state = new.state,
        node = NULL,
        blockers = blockers | iif(new.delay > 0, {TIME}, 0)
            | iif(crashes + (new.outcome IS 'crashed') >= {CRASHES_OF_A_SUSPECT}, {SUSPECT}, 0),
        run_at = iif(new.delay > 0, new.now + new.delay, run_at),
        attempt = attempt - (node IS NOT NULL AND new.outcome IS NULL),
        failures = failures + new.uses_retry,
        crashes = crashes + (new.outcome IS 'crashed'),
        cleanup = coalesce(new.cleanup, cleanup),
        error = new.error
    WHERE seq = new.seq;

    INSERT INTO endings (seq, kind, state, claim, attempt, size, run_at, started_at, ended_at,
        cleanup, error)
    SELECT seq, kind, state, claim, attempt, size, run_at, started_at, new.now, cleanup, error
    FROM live WHERE seq = new.seq AND state <> 'Queued';

    DELETE FROM live WHERE seq = new.seq AND state <> 'Queued';

    INSERT INTO pass_key SELECT key FROM tasks WHERE seq = new.seq AND key IS NOT NULL;
END;

CREATE TEMP TRIGGER settle INSTEAD OF INSERT ON command WHEN new.rule = 'settle' BEGIN
    -- A stored cancel beats the state that the node asks for. A claim that is no longer the task's
    -- own matches no row, so the new owner wins.
    INSERT INTO set_back
    SELECT seq, new.now, iif(state = 'Cancelling', 'Cancelled', json_extract(value, '$.state')),
        json_extract(value, '$.outcome'), json_extract(value, '$.cleanup'),
        json_extract(value, '$.error'), json_extract(value, '$.traceback'),
        json_extract(value, '$.delay'), json_extract(value, '$.uses_retry')
    FROM json_each(new.body, '$.setbacks') CROSS JOIN live
    WHERE seq = json_extract(value, '$.seq') AND claim = json_extract(value, '$.claim')
        AND node IS NOT NULL;

    INSERT INTO results VALUES ('null');
END;
