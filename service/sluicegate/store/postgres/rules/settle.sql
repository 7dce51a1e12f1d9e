-- Takes each task from its node, if it has one, and leaves it in `state`. Each is given as the
-- fields of a Setback. A stored cancel beats the state that is asked for.
CREATE FUNCTION rules.set_back(setbacks jsonb, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    movements rules.movement[];
    keys text[];
BEGIN
    WITH changed AS (
        SELECT live.seq, kind, key, rank, live.claim, size, started_at, outcome, given.error,
            traceback, live.state AS source,
            CASE live.state WHEN 'Cancelling' THEN 'Cancelled' ELSE given.state END AS target,
            blockers | CASE WHEN delay > 0 THEN {TIME} ELSE 0 END
                | CASE WHEN crashes + crashed >= {CRASHES_OF_A_SUSPECT} THEN {SUSPECT} ELSE 0 END
                AS blockers,
            CASE WHEN delay > 0 THEN now + delay ELSE run_at END AS run_at,
            attempt - (node IS NOT NULL AND outcome IS NULL)::integer AS attempt,
            failures + (uses_retry IS TRUE)::integer AS failures, crashes + crashed AS crashes,
            given.cleanup AS attempt_cleanup, coalesce(given.cleanup, live.cleanup) AS cleanup
        FROM jsonb_to_recordset(setbacks) AS given (
            seq bigint, state text, outcome text, cleanup text, error text, traceback text,
            delay bigint, uses_retry boolean
        ) JOIN sluicegate.live ON live.seq = ANY (ARRAY[given.seq]),
            CAST(outcome IS NOT DISTINCT FROM 'crashed' AS integer) AS crashed
    ), recorded AS (
        INSERT INTO sluicegate.attempts (seq, number, started_at, ended_at, outcome, cleanup, error,
            traceback)
        SELECT seq, attempt, started_at, now, outcome, attempt_cleanup, error, traceback
        FROM changed WHERE outcome IS NOT NULL
    ), forgotten AS (
        DELETE FROM sluicegate.attempts USING changed
        WHERE changed.outcome IS NOT NULL AND attempts.seq = ANY (ARRAY[changed.seq])
            AND number <= attempt - {KEPT_ATTEMPTS}
    ), requeued AS (
        UPDATE sluicegate.live SET state = 'Queued', node = NULL, blockers = changed.blockers,
            run_at = changed.run_at, attempt = changed.attempt, failures = changed.failures,
            crashes = changed.crashes, cleanup = changed.cleanup, error = changed.error
        FROM changed WHERE target = 'Queued' AND live.seq = ANY (ARRAY[changed.seq])
    ), removed AS (
        DELETE FROM sluicegate.live
        WHERE seq = ANY (array(SELECT seq FROM changed WHERE target <> 'Queued'))
    ), ended AS (
        INSERT INTO sluicegate.endings (seq, kind, state, claim, attempt, size, run_at, started_at,
            ended_at, cleanup, error)
        SELECT seq, kind, target, claim, attempt, size, run_at, started_at, now, cleanup, error
        FROM changed WHERE target <> 'Queued'
    )
    SELECT array_agg(rules.moved(
            kind, source, target, CASE WHEN target = 'Queued' THEN blockers END, rank, seq
        )),
        array_agg(key) FILTER (WHERE key IS NOT NULL AND target <> 'Queued')
    INTO movements, keys FROM changed;

    PERFORM rules.move(movements), rules.pass_keys(keys);
END $$;

CREATE FUNCTION rules.settle(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    -- A claim that is no longer the task's own matches no row, so the new owner wins.
    PERFORM rules.set_back(jsonb_agg(value), now)
    FROM jsonb_array_elements(body -> 'setbacks') JOIN sluicegate.live
        ON seq = ANY (ARRAY[(value -> 'seq')::bigint]) AND claim = (value -> 'claim')::integer
    WHERE state <> 'Queued';
    RETURN 'null';
END $$;
