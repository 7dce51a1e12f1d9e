-- Some roots that are past their kind's retention. A failed undo is work that someone still has to
-- do, so it keeps its tree.
CREATE FUNCTION rules.prunable(now bigint, most integer) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN array(
        SELECT seq FROM sluicegate.kinds, LATERAL (
            SELECT seq FROM sluicegate.endings
            WHERE is_child IS FALSE AND kind = kinds.kind AND ended_at <= now - retention
                AND ended_at >= (SELECT first_ended FROM sluicegate.lanes WHERE kind = kinds.kind)
                AND (SELECT min(undo) FROM sluicegate.failed_undos WHERE ancestor = seq) IS NULL
            ORDER BY ended_at LIMIT most
        ) AS oldest
        ORDER BY kinds.kind LIMIT most
    );
END $$;

-- A tree expires with its root. A task that is pruned leaves its journal behind until that is empty
-- and its children have gone too, so a large tree goes a little at a time. Until then, the children
-- read their parent's id from that journal. A prune gives way to any lock at once, as every commit
-- would wait behind it.
CREATE FUNCTION rules.prune(me text, body jsonb, now bigint) RETURNS json
LANGUAGE plpgsql SET lock_timeout = '50ms' AS $$
DECLARE
    most integer := body -> 'limit';
    pruned bigint[] := array(SELECT seq FROM rules.pruned LIMIT most);
    cleared integer := rules.clear_journals(nullif(pruned, '{}'));
    expired bigint[];
    aliases integer;
BEGIN
    IF cleared > 0 THEN
        RETURN to_json(cleared);
    ELSIF now > (body #>> '{expected,latest}')::bigint THEN
        now := body #>> '{expected,now}';
    END IF;

    expired := array(
        SELECT unnest(rules.prunable(now, most) || rules.detached(most))
        UNION ALL SELECT seq FROM sluicegate.tasks WHERE parent = ANY (pruned) LIMIT most
    );
    expired := array(
        SELECT seq FROM (
            SELECT seq, sum(bytes) OVER (ORDER BY ended_at, seq) - bytes AS bytes_before FROM (
                SELECT seq, ended_at, {ENDING_BYTES}
                    + coalesce((SELECT size FROM sluicegate.journals WHERE seq = endings.seq), 0)
                    AS bytes
                FROM sluicegate.endings WHERE seq = ANY (expired) OFFSET 0
            ) AS sized
        ) AS summed WHERE bytes_before < {BYTE_BUDGET}
    );
    PERFORM rules.remove(expired);

    DELETE FROM sluicegate.aliases WHERE ctid = ANY (array(
        SELECT ctid FROM rules.aliases_by_time
        WHERE sent_at <= now - (SELECT max(retention) FROM sluicegate.kinds)
        ORDER BY sent_at LIMIT most
    ));
    GET DIAGNOSTICS aliases = ROW_COUNT;
    RETURN to_json(aliases + cardinality(expired));
END $$;

-- Deletes tasks that have ended.
CREATE FUNCTION rules.remove(seqs bigint[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    journaled bigint[] := nullif(
        array(SELECT seq FROM sluicegate.journals WHERE seq = ANY (seqs)), '{}'
    );
    parents bigint[];
    movements rules.movement[] := (
        SELECT array_agg(rules.moved(kind, state, NULL)) FROM sluicegate.endings
        WHERE seq = ANY (seqs)
    );
BEGIN
    IF journaled IS NOT NULL THEN
        UPDATE sluicegate.journals
        SET pruned_id = (SELECT id FROM sluicegate.tasks WHERE seq = journals.seq)
        WHERE seq = ANY (journaled);
        PERFORM sluicegate.lower_mark('pruned', min(seq)) FROM unnest(journaled) AS seq;
    END IF;
    DELETE FROM sluicegate.attempts WHERE seq = ANY (seqs);
    DELETE FROM sluicegate.retries WHERE seq = ANY (seqs);
    DELETE FROM sluicegate.reports WHERE seq = ANY (seqs);
    DELETE FROM sluicegate.endings WHERE seq = ANY (seqs);
    WITH gone AS (DELETE FROM sluicegate.tasks WHERE seq = ANY (seqs) RETURNING parent)
    SELECT array_agg(parent) FILTER (WHERE parent IS NOT NULL) INTO parents FROM gone;

    UPDATE sluicegate.journals SET detached_to = NULL
    WHERE seq = ANY (parents) AND detached_to + 0 > 0 AND (
        SELECT true FROM sluicegate.tasks WHERE parent = journals.seq AND -seq >= -detached_to
        ORDER BY -seq LIMIT 1
    ) IS NULL;

    -- A parent that has restarted lives on, and keeps its journal.
    parents := array(
        SELECT seq FROM sluicegate.journals WHERE seq = ANY (parents) AND pruned_id <> ''
    );
    PERFORM rules.clear_journals(nullif(journaled || parents, '{}')), rules.move(movements);
END $$;

-- Deletes some rows of these journals, whose tasks have been deleted, and fewer if the rows are
-- large. An empty journal goes too, once it has no child. Returns how many rows it deleted.
CREATE FUNCTION rules.clear_journals(seqs bigint[]) RETURNS integer LANGUAGE plpgsql STRICT AS $$
DECLARE
    most integer := (
        SELECT least({CLEARED_AT_ONCE}, 1 + {BYTE_BUDGET} * sum(changes) / greatest(sum(size), 1))
        FROM sluicegate.journals WHERE seq = ANY (seqs)
    );
    cleared integer;
    emptied integer;
BEGIN
    WITH records AS (
        DELETE FROM sluicegate.records WHERE ctid = ANY (array(
            SELECT ctid FROM sluicegate.records WHERE seq = ANY (seqs) LIMIT most
        )) RETURNING 1
    ), undos AS (
        DELETE FROM sluicegate.undos WHERE ctid = ANY (array(
            SELECT ctid FROM sluicegate.undos WHERE owner = ANY (seqs) LIMIT most
        )) RETURNING 1
    ), failed_undos AS (
        DELETE FROM sluicegate.failed_undos WHERE ctid = ANY (array(
            SELECT ctid FROM sluicegate.failed_undos WHERE ancestor = ANY (seqs) LIMIT most
        )) RETURNING 1
    ), signals AS (
        DELETE FROM sluicegate.signals WHERE ctid = ANY (array(
            SELECT ctid FROM sluicegate.signals WHERE seq = ANY (seqs) LIMIT most
        )) RETURNING 1
    ), chunks AS (
        DELETE FROM sluicegate.chunks WHERE ctid = ANY (array(
            SELECT ctid FROM sluicegate.chunks WHERE seq = ANY (seqs) LIMIT most
        )) RETURNING 1
    )
    SELECT count(*) INTO cleared FROM (
        TABLE records UNION ALL TABLE undos UNION ALL TABLE failed_undos
        UNION ALL TABLE signals UNION ALL TABLE chunks
    ) AS deleted;

    DELETE FROM sluicegate.journals WHERE seq = ANY (seqs) AND cleared < most AND (
        SELECT true FROM sluicegate.tasks WHERE parent = journals.seq ORDER BY -seq LIMIT 1
    ) IS NULL;
    GET DIAGNOSTICS emptied = ROW_COUNT;
    RETURN cleared + emptied;
END $$;
