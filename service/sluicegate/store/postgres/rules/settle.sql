-- Takes tasks from their nodes. Each is given as the fields of an UnsuccessfulRun, and goes to its
-- `state` once its tree allows, which for most is at once. A stored cancel beats that state. A
-- claim that is no longer the task's own matches no row, so the new owner wins.
CREATE FUNCTION rules.end_runs(unsuccessful_runs jsonb, now bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    movements rules.movement[];
    ended_attempts jsonb;
    unwinding bigint[];
    parents bigint[];
BEGIN
    WITH given AS (
        SELECT given.*, live.state AS source, live.cleanup AS last_cleanup, wanted, unwinds,
            (outcome IS NOT DISTINCT FROM 'crashed')::integer AS crashed,
            wait_reason IS NOT NULL AS woke
        FROM jsonb_to_recordset(unsuccessful_runs) AS given (
            seq bigint, claim integer, state text, outcome text, cleanup text, error text,
            traceback text, delay bigint, uses_retry boolean, stops_children boolean,
            failed_records jsonb, logs text
        ) JOIN sluicegate.live
            ON live.seq = ANY (ARRAY[given.seq]) AND live.claim = given.claim AND {IS_CLAIMED},
            coalesce(CASE live.state WHEN 'Cancelling' THEN 'Cancelled' END, given.state) AS wanted,
            CAST(wanted <> 'Queued' OR (stops_children IS TRUE AND has_journal) AS boolean)
                AS unwinds
    ), voided AS (
        UPDATE sluicegate.records SET is_void = true, requeued_to = NULL
        FROM given, jsonb_array_elements(failed_records) AS key
        WHERE records.seq = ANY (ARRAY[given.seq]) AND name = ANY (ARRAY[key ->> 0])
            AND number = (key -> 1)::integer
    ), changed AS (
        UPDATE sluicegate.live SET
            state = CASE
                WHEN wanted = 'Cancelled' THEN 'Unwinding'
                WHEN unwinds THEN CASE WHEN parent IS NULL THEN 'Waiting' ELSE 'WaitingChild' END
                WHEN outcome IS NULL THEN coalesce(claimed_from, 'Queued')
                WHEN parent IS NULL THEN 'Queued' ELSE 'QueuedChild'
            END,
            verdict = CASE WHEN unwinds THEN wanted END,
            blockers = blockers
                | CASE WHEN unwinds THEN {TREE} WHEN delay > 0 THEN {TIME} ELSE 0 END
                | CASE WHEN crashes + crashed >= {CRASHES_OF_A_SUSPECT} THEN {SUSPECT} ELSE 0 END,
            wait_reason = CASE
                WHEN unwinds THEN 'children' WHEN outcome IS NULL THEN wait_reason
            END,
            wait_detail = NULL,
            node = NULL,
            run_at = CASE WHEN delay > 0 THEN now + delay ELSE run_at END,
            timed_at = CASE WHEN delay > 0 THEN now ELSE timed_at END,
            -- A task that never started gets its attempt's number back. With a cleanup but no
            -- outcome, it was claimed ahead by a node that died, so its handler may have seen the
            -- number.
            attempt = attempt - (outcome IS NULL AND NOT woke AND given.cleanup IS NULL)::integer,
            started_at = CASE WHEN outcome IS NULL AND NOT woke AND (delay > 0) IS NOT TRUE THEN (
                SELECT started_at FROM sluicegate.attempts
                WHERE (seq, number) = (live.seq, live.attempt - 1)
            ) ELSE started_at END,
            failures = failures + (uses_retry IS TRUE)::integer,
            crashes = crashes + crashed,
            cleanup = coalesce(given.cleanup, live.cleanup),
            error = given.error
        FROM given WHERE live.seq = ANY (ARRAY[given.seq])
        RETURNING live.seq, unwinds, has_journal,
            rules.moved(kind, source, live.state, blockers, rank, live.seq, group_name) AS movement,
            -- A task that was woken is in the middle of an attempt, so a cancel has one to record.
            CASE WHEN outcome IS NOT NULL OR (woke AND wanted = 'Cancelled')
            THEN jsonb_build_object(
                'seq', live.seq, 'outcome', coalesce(outcome, 'cancelled'), 'error', given.error,
                'cleanup', CASE WHEN outcome IS NULL THEN last_cleanup ELSE given.cleanup END,
                'traceback', traceback, 'logs', logs
            ) END AS ended_attempt
    )
    SELECT array_agg(movement), jsonb_agg(ended_attempt) FILTER (WHERE ended_attempt IS NOT NULL),
        array_agg(seq) FILTER (WHERE unwinds), array_agg(seq) FILTER (WHERE unwinds AND has_journal)
    INTO movements, ended_attempts, unwinding, parents FROM changed;

    PERFORM rules.move(movements), rules.end_attempts(ended_attempts, now),
        rules.cancel_children(parents, now);
    PERFORM rules.review(unwinding, now);
END $$;

CREATE FUNCTION rules.end_attempts(ended jsonb, now bigint) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
    WITH recorded AS (
        INSERT INTO sluicegate.attempts (seq, number, started_at, ended_at, outcome, cleanup, error,
            traceback, logs, ran_on)
        SELECT live.seq, attempt, started_at, now, outcome, given.cleanup, given.error, traceback,
            logs, ran_on
        FROM jsonb_to_recordset(ended) AS given (
            seq bigint, outcome text, cleanup text, error text, traceback text, logs text
        ) JOIN sluicegate.live ON live.seq = ANY (ARRAY[given.seq])
        RETURNING seq, number
    )
    DELETE FROM sluicegate.attempts USING recorded
    WHERE attempts.seq = ANY (ARRAY[recorded.seq])
        AND attempts.number <= recorded.number - {KEPT_ATTEMPTS};
END $$;

CREATE FUNCTION rules.settle(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    PERFORM rules.return_turns(body -> 'unsuccessful_runs');
    PERFORM rules.end_runs(body -> 'unsuccessful_runs', now);
    RETURN 'null';
END $$;
