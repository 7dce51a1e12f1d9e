-- How many of `wanted` tasks fit. Staged tasks are in no lane yet, so they are counted here.
CREATE FUNCTION rules.room(capacity bigint, waiting_capacity bigint, wanted integer) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    room bigint;
    most_staged bigint;
BEGIN
    SELECT (
            SELECT CASE WHEN sum(sleeping) >= waiting_capacity THEN 0
                ELSE capacity - coalesce(sum(queued + waiting), 0) END
            FROM sluicegate.lanes
        ),
        coalesce(max(seq) - min(seq) + 1, 0)
    INTO room, most_staged FROM sluicegate.live WHERE blockers & {STAGED} <> 0
        -- Serializable transactions that read each other's staged tasks would abort each other.
        AND current_setting('transaction_isolation') <> 'serializable';
    IF most_staged > 0 AND room - most_staged < wanted THEN
        room := room - (SELECT count(*) FROM sluicegate.live WHERE blockers & {STAGED} <> 0);
    END IF;
    RETURN greatest(least(room, wanted), 0);
END $$;

-- Stores the first of the tasks that are new and fit, and answers each one's blockers by its id.
CREATE FUNCTION rules.insert_tasks(
    submitted jsonb, capacity bigint, waiting_capacity bigint, staged integer, now bigint
) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    room bigint := rules.room(capacity, waiting_capacity, jsonb_array_length(submitted));
    stored jsonb;
    movements rules.movement[];
    keys text[];
BEGIN
    WITH new AS (
        SELECT *, greatest(now + coalesce(delay, 0), run_at) AS due
        FROM jsonb_to_recordset(submitted) AS new (
            id text, draft jsonb, meta text, note text, priority integer, key text, delay bigint,
            run_at bigint
        )
        WHERE (SELECT seq FROM sluicegate.tasks WHERE id = new.id) IS NULL LIMIT room
    ), due_times AS (
        SELECT jsonb_object_agg(id, due) AS by_id FROM new WHERE due > now
    ), written AS (
        INSERT INTO sluicegate.tasks (id, kind, priority, key, accepted_at, is_named, meta,
            note, input)
        SELECT id, draft ->> 'kind', coalesce(priority, 0), key, now,
            draft -> 'is_named' IS NOT DISTINCT FROM 'true', meta, note, draft ->> 'input'
        FROM new ON CONFLICT (id) DO NOTHING
        RETURNING seq, id, kind, priority, key,
            octet_length(input) + coalesce(octet_length(note), 0) AS size
    ), placed AS (
        SELECT written.*, coalesce(due, now) AS run_at,
            staged | CASE WHEN due IS NULL THEN 0 ELSE {TIME} END
                | CASE WHEN key IS NULL THEN 0 ELSE {KEY} END AS blockers
        FROM written, due_times, CAST(by_id -> id AS bigint) AS due
    ), queued AS (
        INSERT INTO sluicegate.live (seq, kind, blockers, rank, key, size, run_at)
        SELECT seq, kind, blockers, -2::bigint * priority, key, size, run_at FROM placed
    )
    SELECT coalesce(jsonb_object_agg(id, blockers), '{}'),
        array_agg(rules.moved(kind, NULL, 'Queued', blockers, -2::bigint * priority, seq)),
        array_agg(key) FILTER (WHERE key IS NOT NULL)
    INTO stored, movements, keys FROM placed;

    IF staged = 0 THEN
        PERFORM rules.move(movements);
    END IF;
    IF staged = 0 AND keys IS NOT NULL THEN
        PERFORM rules.pass_keys(keys);
        SELECT coalesce(jsonb_object_agg(id, blockers), '{}') INTO stored
        FROM sluicegate.tasks JOIN sluicegate.live ON live.seq = ANY (ARRAY[tasks.seq])
        WHERE id = ANY (array(SELECT jsonb_object_keys(stored)));
    END IF;
    RETURN stored;
END $$;

-- An id that a caller's open transaction has staged would block the insert, so it is set aside.
-- Each costs a short wait, and after ten the rest of the tasks are set aside untried.
CREATE FUNCTION rules.admit(me text, body jsonb, now bigint) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    submitted jsonb := body -> 'tasks';
    capacity bigint := body -> 'capacity';
    waiting_capacity bigint := body -> 'waiting_capacity';
    task jsonb;
    stored jsonb := '{}';
    contended text[] := '{}';
BEGIN
    -- A lock on a whole table is waited for as usual, so that it is never taken for a staged id.
    LOCK TABLE sluicegate.tasks, sluicegate.live, sluicegate.lanes IN ROW EXCLUSIVE MODE;
    SET LOCAL lock_timeout = '10ms';
    BEGIN
        stored := rules.insert_tasks(submitted, capacity, waiting_capacity, 0, now);
    EXCEPTION WHEN lock_not_available THEN
        FOR task IN SELECT jsonb_array_elements(submitted) LOOP
            BEGIN
                IF cardinality(contended) >= 10 THEN
                    RAISE lock_not_available;
                END IF;
                stored := stored || rules.insert_tasks(
                    jsonb_build_array(task), capacity, waiting_capacity, 0, now
                );
            EXCEPTION WHEN lock_not_available THEN
                contended := contended || (task ->> 'id');
            END;
        END LOOP;
    END;

    SET LOCAL lock_timeout = '3s';

    RETURN json_build_object(
        'stored', stored,
        'contended', contended,
        'too_many_wait', (SELECT sum(sleeping) >= waiting_capacity FROM sluicegate.lanes) IS TRUE,
        'known', array(SELECT id FROM sluicegate.tasks WHERE id = ANY (array(
            SELECT value ->> 'id' FROM jsonb_array_elements(submitted)
            WHERE NOT stored ? (value ->> 'id')
        ))),
        'waits', (
            SELECT coalesce(json_object_agg(submitted_kind, reason), '{}')
            FROM (
                SELECT DISTINCT value #>> '{draft,kind}' AS submitted_kind
                FROM jsonb_array_elements(submitted)
            ) AS kinds, LATERAL (
                SELECT max(reason) AS reason FROM rules.kind_waits WHERE kind = submitted_kind
            ) AS waits
            WHERE reason IS NOT NULL
        )
    );
END $$;
