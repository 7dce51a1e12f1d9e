-- Makes void the records that a cancel of these tasks' children cuts short. Returns the children
-- that have not ended, but for undos.
CREATE FUNCTION rules.abandon_children(parents bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    UPDATE sluicegate.records SET is_void = true, requeued_to = NULL
    WHERE seq = ANY (parents) AND {IS_CUT_SHORT};

    RETURN array(
        SELECT seq FROM sluicegate.live WHERE parent = ANY (parents)
            AND (SELECT record IS NOT NULL FROM sluicegate.tasks WHERE seq = live.seq)
    );
END $$;

-- Makes these tasks Cancelling, with all under them but undos. It ends none of them: a node ends
-- those that it runs, and a review the others.
CREATE FUNCTION rules.cancel_trees(level bigint[], now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    movements rules.movement[];
    parents bigint[];
BEGIN
    WHILE level <> '{}' LOOP
        WITH changed AS (
            UPDATE sluicegate.live SET
                state = CASE WHEN node IS NULL THEN 'Unwinding' ELSE 'Cancelling' END,
                verdict = CASE
                    WHEN node IS NULL OR (has_journal AND EXISTS (
                        SELECT FROM sluicegate.records
                        WHERE seq = live.seq AND unfinished > 0 OFFSET 0
                    )) THEN 'Cancelled' ELSE verdict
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
                FROM sluicegate.live WHERE seq = ANY (level) OFFSET 0
            ) AS before
            WHERE live.ctid = place
            RETURNING seq, rules.moved(kind, source, state, in_group => group_name) AS movement,
                has_journal, was_parked, attempt, started_at, cleanup
        ), recorded AS (
            -- Does what `end_attempts` does, without its lookups, which are slow in a large tree.
            INSERT INTO sluicegate.attempts (seq, number, started_at, ended_at, outcome, cleanup)
            SELECT seq, attempt, started_at, now, 'cancelled', cleanup FROM changed WHERE was_parked
        ), forgotten AS (
            DELETE FROM sluicegate.attempts USING changed
            WHERE was_parked AND attempt > {KEPT_ATTEMPTS}
                AND attempts.seq = ANY (ARRAY[changed.seq]) AND number <= attempt - {KEPT_ATTEMPTS}
        )
        SELECT array_agg(movement), array_agg(seq) FILTER (WHERE has_journal)
        INTO movements, parents FROM changed;

        PERFORM rules.move(movements);
        EXIT WHEN parents IS NULL;
        level := rules.abandon_children(parents);
    END LOOP;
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
    PERFORM rules.cancel_trees(seqs, now);
    PERFORM rules.review(seqs, now);
    RETURN 'null';
END $$;
