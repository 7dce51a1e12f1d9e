-- A prune may take roots that are past their kind's retention, and children that restarts have left
-- behind. But a failed undo is work that someone still has to do, so it keeps the tasks above it.
-- There may be any number of those, so a search notes the ones that it passes, and later ones skip
-- them: a root by `is_kept`, and children by their parent's `kept_to`.

CREATE FUNCTION rules.expired_roots(now bigint, most integer) RETURNS TABLE (seq bigint)
LANGUAGE sql STABLE AS $$
    SELECT seq FROM sluicegate.kinds, LATERAL (
        SELECT seq FROM sluicegate.endings
        WHERE is_child IS FALSE AND NOT is_kept AND kind = kinds.kind AND ended_at <= now - retention
            AND ended_at >= (SELECT first_ended FROM sluicegate.lanes WHERE kind = kinds.kind)
        ORDER BY ended_at LIMIT most
    ) AS oldest
    ORDER BY kinds.kind LIMIT most
$$;

CREATE FUNCTION rules.detached(most integer) RETURNS TABLE (seq bigint, parent bigint)
LANGUAGE sql STABLE AS $$
    SELECT child.seq, journals.seq FROM sluicegate.journals, LATERAL (
        SELECT seq FROM sluicegate.tasks
        WHERE parent = journals.seq AND -seq >= -detached_to AND -seq < -kept_to
        ORDER BY -seq DESC LIMIT most
    ) AS child
    WHERE detached_to > kept_to AND pruned_id IS NULL LIMIT most
$$;

CREATE FUNCTION rules.failed_undo_under(task bigint) RETURNS TABLE (undo bigint)
LANGUAGE sql STABLE AS $$ SELECT min(undo) FROM sluicegate.failed_undos WHERE ancestor = task $$;

-- Some of the tasks that a prune may take, with the roots first.
CREATE FUNCTION rules.prunable(now bigint, most integer) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT true FROM sluicegate.failed_undos ORDER BY undo LIMIT 1) THEN
        UPDATE sluicegate.endings SET is_kept = true WHERE seq = ANY (array(
            SELECT seq FROM rules.expired_roots(now, {PASSED_AT_ONCE}), rules.failed_undo_under(seq)
            WHERE undo IS NOT NULL
        ));
        UPDATE sluicegate.journals SET kept_to = last_kept FROM (
            SELECT parent, coalesce(min(seq) FILTER (WHERE undo IS NULL) - 1, max(seq)) AS last_kept
            FROM rules.detached({PASSED_AT_ONCE}), rules.failed_undo_under(seq)
            GROUP BY parent HAVING count(undo) > 0
        ) AS passed WHERE seq = ANY (ARRAY[parent]) AND kept_to < last_kept;
    END IF;
    RETURN array(
        SELECT seq FROM (
            SELECT seq FROM rules.expired_roots(now, {PASSED_AT_ONCE})
            UNION ALL SELECT seq FROM rules.detached({PASSED_AT_ONCE})
        ) AS found, rules.failed_undo_under(seq) WHERE undo IS NULL LIMIT most
    );
END $$;

-- Lets searches look again at these tasks and their children, as an undo under them has run again.
CREATE FUNCTION rules.stop_keeping(seqs bigint[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    UPDATE sluicegate.journals SET kept_to = 0 WHERE seq = ANY (seqs) AND kept_to > 0;

    WITH freed AS (
        UPDATE sluicegate.endings SET is_kept = false WHERE seq = ANY (seqs) AND is_kept
        RETURNING kind, ended_at
    )
    UPDATE sluicegate.lanes SET first_ended = oldest
    FROM (SELECT kind AS its_kind, min(ended_at) AS oldest FROM freed GROUP BY kind) AS kinds
    WHERE kind = ANY (ARRAY[its_kind]) AND first_ended > oldest;
END $$;
