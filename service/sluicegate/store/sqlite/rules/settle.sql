-- Takes a task from its node. It goes to `state` once its tree allows, which for most is at once.
-- The caller follows its last run with `unwind`, so that no run of a command beats another.
CREATE TEMP VIEW end_runs (
    seq, now, state, outcome, cleanup, error, traceback, delay, uses_retry, stops_children
) AS SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TABLE next_state (state, verdict, blockers);

CREATE TEMP TRIGGER end_runs INSTEAD OF INSERT ON end_runs BEGIN
    -- A task that was woken is in the middle of an attempt, so a cancel has one to record.
    INSERT INTO end_attempt
    SELECT seq, new.now, coalesce(new.outcome, 'cancelled'), coalesce(new.cleanup, iif(
        new.outcome IS NULL, cleanup, NULL
    )), new.error, new.traceback
    FROM live WHERE seq = new.seq
        AND (new.outcome IS NOT NULL OR (wait_reason IS NOT NULL AND new.state = 'Cancelled'));

    INSERT INTO next_state SELECT
        CASE
            WHEN new.state = 'Cancelled' THEN 'Unwinding'
            WHEN unwinds THEN iif(parent IS NULL, 'Waiting', 'WaitingChild')
            WHEN new.outcome IS NULL THEN coalesce(claimed_from, 'Queued')
            ELSE iif(parent IS NULL, 'Queued', 'QueuedChild')
        END,
        iif(unwinds, new.state, NULL),
        blockers | iif(unwinds, {TREE}, iif(new.delay > 0, {TIME}, 0))
            | iif(crashes + (new.outcome IS 'crashed') >= {CRASHES_OF_A_SUSPECT}, {SUSPECT}, 0)
    FROM live, (
        SELECT new.state <> 'Queued' OR (new.stops_children AND has_journal) AS unwinds
        FROM live WHERE seq = new.seq
    ) WHERE seq = new.seq;

    INSERT INTO move SELECT kind, live.state, next.state, 1,
        iif(next.blockers = 0, rank, NULL), iif(next.blockers = 0, seq, NULL), group_name
    FROM live, next_state AS next WHERE seq = new.seq;

    UPDATE live SET
        (state, verdict, blockers) = (SELECT * FROM next_state),
        wait_reason = CASE
            WHEN (SELECT verdict FROM next_state) IS NOT NULL THEN 'children'
            WHEN new.outcome IS NULL THEN wait_reason
        END,
        wait_detail = NULL,
        node = NULL,
        run_at = iif(new.delay > 0, new.now + new.delay, run_at),
        timed_at = iif(new.delay > 0, new.now, timed_at),
        -- A task that never started gets its attempt's number back. With a cleanup but no outcome,
        -- it was claimed ahead by a node that died, so its handler may have seen the number.
        attempt = attempt - (new.outcome IS NULL AND wait_reason IS NULL AND new.cleanup IS NULL),
        started_at = iif(new.outcome IS NULL AND wait_reason IS NULL AND NOT new.delay, (
            SELECT started_at FROM attempts WHERE seq = new.seq AND number = live.attempt - 1
        ), started_at),
        failures = failures + new.uses_retry,
        crashes = crashes + (new.outcome IS 'crashed'),
        cleanup = coalesce(new.cleanup, cleanup),
        error = new.error
    WHERE seq = new.seq;
    DELETE FROM next_state;

    INSERT INTO reviewed (seq) SELECT seq FROM live WHERE seq = new.seq AND verdict IS NOT NULL;
END;

-- Cancels the children of the tasks that `end_runs` has given a verdict, and reviews those tasks.
CREATE TEMP VIEW unwind (now) AS SELECT NULL;

CREATE TEMP TRIGGER unwind INSTEAD OF INSERT ON unwind WHEN EXISTS (SELECT 1 FROM reviewed) BEGIN
    INSERT INTO cancel_children SELECT seq, new.now FROM reviewed CROSS JOIN journals USING (seq);
    INSERT INTO review VALUES (new.now);
END;

CREATE TEMP VIEW end_attempt (seq, now, outcome, cleanup, error, traceback) AS
SELECT NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER end_attempt INSTEAD OF INSERT ON end_attempt BEGIN
    INSERT INTO attempts (seq, number, started_at, ended_at, outcome, cleanup, error, traceback,
        ran_on)
    SELECT seq, attempt, started_at, new.now, new.outcome, new.cleanup, new.error, new.traceback,
        ran_on
    FROM live WHERE seq = new.seq;

    DELETE FROM attempts WHERE seq = new.seq
        AND number <= (SELECT attempt FROM live WHERE seq = new.seq) - {KEPT_ATTEMPTS};
END;

-- A claim that is no longer the task's own matches no row, so the new owner wins.
CREATE TEMP VIEW settle (now, given) AS SELECT NULL, NULL;

CREATE TEMP TRIGGER settle_one INSTEAD OF INSERT ON settle WHEN EXISTS (
    SELECT 1 FROM live WHERE seq = json_extract(new.given, '$.seq')
        AND claim = json_extract(new.given, '$.claim') AND node IS NOT NULL
) BEGIN
    UPDATE records SET is_void = 1, requeued_to = NULL
    WHERE seq = json_extract(new.given, '$.seq') AND (name, number) IN (
        SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]')
        FROM json_each(new.given, '$.failed_records')
    );

    -- A stored cancel beats the state that the node asks for.
    INSERT INTO end_runs
    SELECT seq, new.now,
        iif(state = 'Cancelling', 'Cancelled', json_extract(new.given, '$.state')),
        json_extract(new.given, '$.outcome'), json_extract(new.given, '$.cleanup'),
        json_extract(new.given, '$.error'), json_extract(new.given, '$.traceback'),
        json_extract(new.given, '$.delay'), json_extract(new.given, '$.uses_retry'),
        json_extract(new.given, '$.stops_children')
    FROM live WHERE seq = json_extract(new.given, '$.seq');

    UPDATE attempts SET logs = json_extract(new.given, '$.logs')
    WHERE json_type(new.given, '$.logs') = 'text' AND (seq, number) = (
        SELECT seq, attempt FROM live WHERE seq = json_extract(new.given, '$.seq')
    );
END;

CREATE TEMP TRIGGER settle_all INSTEAD OF INSERT ON settle_command BEGIN
    INSERT INTO return_turns VALUES (json_extract(new.body, '$.unsuccessful_runs'));
    INSERT INTO settle SELECT new.now, value FROM json_each(new.body, '$.unsuccessful_runs');
    INSERT INTO unwind VALUES (new.now);
    INSERT INTO results VALUES ('null');
END;
