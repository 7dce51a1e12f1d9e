-- Notes that these tasks' children are to be cancelled. A result that waits for the children
-- becomes void, or a retry would succeed with it and never run them again. Each backoff becomes
-- void too, so that a retry has all of that step's tries.
-- A step keeps its place in a quota's line while a node has the task, since it may be shielded.
CREATE FUNCTION rules.cancel_children(parents bigint[], now bigint) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
    UPDATE sluicegate.records SET is_void = true
    WHERE seq = ANY (parents) AND name = '' AND number = 0;
    UPDATE sluicegate.records SET is_void = true
    WHERE seq = ANY (parents) AND type = 'backoff' AND NOT is_void AND NOT (
        {IS_IN_LINE} AND (SELECT node IS NOT NULL FROM sluicegate.live WHERE seq = records.seq)
    );

    INSERT INTO sluicegate.cancels (parent, record, reached, last_child, asked_at)
    SELECT seq, '', 0, {LAST_SEQ}, now FROM sluicegate.journals
    WHERE seq = ANY (parents) AND children > 0
    ON CONFLICT DO NOTHING;
END $$;

-- Makes these tasks Cancelling, and leaves those under them to `spread_cancels`. It ends none of
-- them: a node ends those that it runs, and a review the others.
CREATE FUNCTION rules.cancel_tasks(seqs bigint[], now bigint) RETURNS void
LANGUAGE plpgsql STRICT AS $$
DECLARE
    movements rules.movement[];
    parents bigint[];
BEGIN
    WITH changed AS (
        UPDATE sluicegate.live SET
            state = CASE WHEN node IS NULL THEN 'Unwinding' ELSE 'Cancelling' END,
            cancelled_at = now,
            verdict = CASE
                WHEN node IS NULL
                    OR (SELECT children FROM sluicegate.journals WHERE seq = live.seq) > 0
                THEN 'Cancelled' ELSE verdict
            END,
            blockers = CASE
                WHEN node IS NULL THEN blockers & ~{TIME} | {TREE} | {REVIEW} ELSE blockers
            END,
            wait_reason = CASE
                WHEN node IS NOT NULL OR wait_reason = 'undo' THEN wait_reason ELSE 'children'
            END,
            wait_detail = NULL,
            error = CASE WHEN verdict IS NOT NULL THEN error END
        FROM (
            SELECT ctid AS place, state AS source,
                node IS NULL AND wait_reason IS NOT NULL AND verdict IS NULL AS was_parked
            FROM sluicegate.live WHERE seq = ANY (seqs) AND state NOT IN {CANCELLED} OFFSET 0
        ) AS before
        WHERE live.ctid = place
        RETURNING seq, rules.moved(kind, source, state, in_group => group_name) AS movement,
            has_journal, was_parked, attempt, started_at, cleanup, ran_on
    ), recorded AS (
        -- Does what `end_attempts` does, without its lookups, which are slow in a large tree.
        INSERT INTO sluicegate.attempts (seq, number, started_at, ended_at, outcome, cleanup,
            ran_on)
        SELECT seq, attempt, started_at, now, 'cancelled', cleanup, ran_on
        FROM changed WHERE was_parked
    ), forgotten AS (
        DELETE FROM sluicegate.attempts USING changed
        WHERE was_parked AND attempt > {KEPT_ATTEMPTS}
            AND attempts.seq = ANY (ARRAY[changed.seq]) AND number <= attempt - {KEPT_ATTEMPTS}
    )
    SELECT array_agg(movement), array_agg(seq) FILTER (WHERE has_journal)
    INTO movements, parents FROM changed;

    PERFORM rules.move(movements), rules.cancel_children(parents, now);
END $$;

-- Takes the cancels down their trees until it has looked at `most` children, and returns how many
-- it did look at. The latest cancel goes first, so that a small one never waits for a large one.
CREATE FUNCTION rules.spread_cancels(most integer, now bigint) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    room integer := most;
    targets bigint[];
BEGIN
    WHILE room > 0 LOOP
        IF (SELECT max(asked_at) FROM rules.cancels_in_order) IS NULL THEN
            RETURN most - room;
        END IF;

        WITH seen AS (
            SELECT place, record, seq, row_number() OVER () = room AS is_cut_short FROM (
                SELECT ctid AS place, * FROM rules.cancels_in_order
                ORDER BY asked_at DESC, parent, last_child LIMIT room
            ) AS cancel LEFT JOIN LATERAL (
                SELECT seq FROM sluicegate.live
                WHERE parent = cancel.parent AND -seq < -reached AND -seq >= -last_child
                ORDER BY -seq DESC LIMIT room
            ) AS child ON true LIMIT room
        ), continued AS (
            UPDATE sluicegate.cancels SET reached = seq FROM seen
            WHERE cancels.ctid = place AND is_cut_short AND seq IS NOT NULL RETURNING place
        ), completed AS (
            DELETE FROM sluicegate.cancels
            WHERE ctid = ANY (array(SELECT place FROM seen EXCEPT SELECT place FROM continued))
        )
        SELECT room - count(*), array_agg(seq) FILTER (WHERE (
            SELECT record IS NOT NULL AND seen.record IN ('', record) FROM sluicegate.tasks
            WHERE seq = seen.seq
        )) INTO room, targets FROM seen;

        PERFORM rules.cancel_tasks(targets, now);
    END LOOP;

    -- Running tasks are cancelled at once, however deep they are. Their ancestors come too, so that
    -- each knows why its child has ended.
    PERFORM rules.cancel_tasks(array(
        WITH RECURSIVE line (seq) AS (
            SELECT seq FROM rules.claimed WHERE parent + 0 IS NOT NULL
            UNION SELECT (SELECT parent FROM sluicegate.tasks WHERE seq = line.seq) FROM line
        )
        SELECT seq FROM line WHERE (SELECT true FROM rules.awaiting_cancel WHERE seq = line.seq)
        ORDER BY seq LIMIT most
    ), now);
    RETURN most;
END $$;

CREATE FUNCTION rules.cancel(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    seqs bigint[] := array(
        SELECT seq FROM sluicegate.tasks
        WHERE id = ANY (array(
            SELECT CASE jsonb_typeof(given) WHEN 'array' THEN given ->> 0 ELSE given #>> '{}' END
            FROM jsonb_array_elements(body -> 'ids') AS given
            WHERE jsonb_typeof(given) <> 'array' OR EXISTS (
                SELECT FROM sluicegate.live WHERE seq = (given ->> 1)::bigint
                    AND claim = (given ->> 2)::integer AND {IS_CLAIMED} OFFSET 0
            )
        )) AND (parent IS NULL OR record IS NOT NULL)
    );
BEGIN
    PERFORM rules.count_staged(array(
        SELECT seq FROM sluicegate.live WHERE seq = ANY (seqs) AND blockers & {STAGED} <> 0
    ));
    PERFORM rules.cancel_tasks(seqs, now);
    PERFORM rules.review(seqs, now);
    RETURN 'null';
END $$;
