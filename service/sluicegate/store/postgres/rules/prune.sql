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
    SELECT rules.clear_undos(ARRAY[owner], number) INTO cleared
    FROM (SELECT owner, number FROM sluicegate.undos WHERE is_dropped ORDER BY number LIMIT 1) AS last;
    IF FOUND THEN
        RETURN to_json(cleared);
    END IF;

    expired := array(
        SELECT unnest(rules.prunable(now, most))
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

    UPDATE sluicegate.journals SET detached_to = (
        SELECT seq FROM sluicegate.tasks WHERE parent = journals.seq AND -seq >= -detached_to
        ORDER BY -seq LIMIT 1
    ) WHERE seq = ANY (parents) AND detached_to + 0 = ANY (seqs);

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
    undos integer := rules.clear_undos(seqs, {LAST_SEQ});
    cleared integer;
    emptied integer;
BEGIN
    WITH records AS (
        DELETE FROM sluicegate.records WHERE ctid = ANY (array(
            SELECT ctid FROM sluicegate.records WHERE seq = ANY (seqs) LIMIT most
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
        TABLE records UNION ALL TABLE failed_undos UNION ALL TABLE signals UNION ALL TABLE chunks
    ) AS deleted;

    DELETE FROM sluicegate.journals WHERE seq = ANY (seqs) AND cleared < most AND (
        SELECT true FROM sluicegate.tasks WHERE parent = journals.seq ORDER BY -seq LIMIT 1
    ) IS NULL AND (undos = 0 OR (
        SELECT true FROM sluicegate.undos WHERE owner = journals.seq ORDER BY owner, number LIMIT 1
    ) IS NULL);
    GET DIAGNOSTICS emptied = ROW_COUNT;
    RETURN undos + cleared + emptied;
END $$;

-- Deletes some of these tasks' undos, from the oldest up to the number `last`, and returns how many.
-- Most may have come from children, so a journal's size says nothing of theirs.
CREATE FUNCTION rules.clear_undos(owners bigint[], last bigint) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    cleared integer;
BEGIN
    DELETE FROM sluicegate.undos WHERE ctid = ANY (array(
        SELECT ctid FROM (
            SELECT ctid, sum(bytes) OVER (ROWS UNBOUNDED PRECEDING) - bytes AS bytes_before FROM (
                SELECT ctid, octet_length(input) AS bytes FROM sluicegate.undos
                WHERE owner = ANY (owners) AND number + 0 <= last
                ORDER BY owner, number LIMIT {CLEARED_AT_ONCE}
            ) AS oldest
        ) AS summed WHERE bytes_before < {BYTE_BUDGET}
    ));
    GET DIAGNOSTICS cleared = ROW_COUNT;
    RETURN cleared;
END $$;
