-- Takes one blocker off some tasks, each of which is ready if that was its last.
CREATE FUNCTION rules.unblock(seqs bigint[], blocker integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    movements rules.movement[];
BEGIN
    WITH changed AS (
        UPDATE sluicegate.live SET blockers = blockers & ~blocker WHERE seq = ANY (seqs)
        -- A staged task is counted only now, so that a caller's transaction locks no lane.
        RETURNING rules.moved(
            kind, NULL, CASE WHEN blocker = {STAGED} THEN 'Queued' END, blockers, rank, seq,
            group_name
        ) AS movement
    )
    SELECT array_agg(movement) INTO movements FROM changed;
    PERFORM rules.move(movements);
END $$;

-- A task with a key is stored as blocked. Whenever no unfinished task holds the key, the oldest one
-- gets it.
CREATE FUNCTION rules.pass_keys(keys text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF keys IS NOT NULL THEN
        PERFORM rules.unblock(array_remove(array(
            SELECT waiter FROM (SELECT DISTINCT unnest(keys) AS passed) AS each, rules.key_queue(passed)
            WHERE holder IS NULL
        ), NULL), {KEY});
    END IF;
END $$;

-- Adds staged tasks to their lanes and to the queues of their keys, so that they can be claimed.
CREATE FUNCTION rules.count_staged(seqs bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF seqs <> '{}' THEN
        PERFORM rules.unblock(seqs, {STAGED});
        PERFORM rules.pass_keys(array_agg(DISTINCT key))
        FROM sluicegate.live WHERE seq = ANY (seqs) AND key IS NOT NULL;
    END IF;
END $$;

CREATE FUNCTION rules.count_oldest_staged() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    seqs bigint[] := array(SELECT seq FROM rules.staged ORDER BY seq LIMIT {ADVANCED_AT_ONCE});
BEGIN
    IF cardinality(seqs) < {ADVANCED_AT_ONCE} THEN
        PERFORM setval('sluicegate.stagings', 0) FROM sluicegate.stagings WHERE last_value > 0;
    END IF;
    PERFORM rules.count_staged(seqs);
END $$;
