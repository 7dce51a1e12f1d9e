-- Whether a check of capacity has to count the staged tasks. Serializable transactions that read
-- each other's staged tasks abort each other. So they count only if the sequence `stagings` says
-- that there may be more than `spare`.
CREATE FUNCTION rules.must_read_staged(spare bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'serializable' THEN
        RETURN true;
    END IF;
    RETURN (SELECT last_value > spare FROM sluicegate.stagings);
END $$;

-- How many of `wanted` tasks fit. Staged tasks are in no lane yet, so they are counted here.
CREATE FUNCTION rules.room(capacity bigint, waiting_capacity bigint, wanted integer) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    room bigint;
    most_staged bigint;
BEGIN
    SELECT CASE WHEN sum(sleeping) >= waiting_capacity THEN 0
        ELSE capacity - coalesce(sum(queued + waiting), 0) END
    INTO room FROM sluicegate.lanes;
    IF rules.must_read_staged(room - wanted) THEN
        SELECT max(seq) - min(seq) + 1 INTO most_staged
        FROM rules.staged;
    END IF;
    IF most_staged > 0 AND room - most_staged < wanted THEN
        room := room - (SELECT count(*) FROM rules.staged);
    END IF;
    RETURN greatest(least(room, wanted), 0);
END $$;

-- A group's capacity and how much of it is free, or no row if it has none. Staged tasks count.
CREATE FUNCTION rules.group_capacity(its_name text, bounds jsonb, wanted integer DEFAULT 1)
RETURNS TABLE (capacity integer, room bigint) LANGUAGE sql STABLE AS $$
    SELECT capacity, unused - CASE WHEN rules.must_read_staged(unused - wanted) THEN (
        SELECT count(*) FROM rules.staged
        WHERE group_name = its_name
    ) ELSE 0 END
    FROM coalesce(
        (SELECT capacity FROM sluicegate.limits WHERE is_group AND name = its_name),
        (bounds ->> 'group_capacity')::integer
    ) AS whole,
    CAST(whole - whole / 2 * (bounds -> 'halves_groups')::boolean::integer AS integer) AS capacity,
    LATERAL (
        SELECT capacity - coalesce(sum(capacity_used), 0) AS unused
        FROM sluicegate.group_lanes WHERE group_name = its_name
    ) AS counted WHERE capacity IS NOT NULL AND its_name IS NOT NULL
$$;

-- The tasks that are new and that their groups have room for, in order.
CREATE FUNCTION rules.within_group_capacity(submitted jsonb, bounds jsonb) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT coalesce(jsonb_agg(task ORDER BY place), '[]') FROM (
        SELECT task ->> 'group' AS its_name, array_agg(task ORDER BY place) AS tasks,
            array_agg(place ORDER BY place) AS places
        FROM jsonb_array_elements(submitted) WITH ORDINALITY AS each (task, place)
        WHERE (SELECT seq FROM sluicegate.tasks WHERE id = task ->> 'id') IS NULL
            AND (SELECT id FROM rules.aliased WHERE alias = task ->> 'id') IS NULL
        GROUP BY 1
    ) AS groups LEFT JOIN rules.group_capacity(its_name, bounds, cardinality(tasks)) ON true,
        unnest(tasks, places) WITH ORDINALITY AS each (task, place, number)
    WHERE number <= coalesce(room, number)
$$;

-- Stores the first of the tasks that are new and fit, and answers each one's blockers by its id.
-- `bounds` has the capacities. A task that takes another's place needs no room in the queue, nor in
-- its group if that is the same.
CREATE FUNCTION rules.insert_tasks(
    submitted jsonb, bounds jsonb, staged integer, now bigint, replaces boolean DEFAULT false,
    replaces_in_group boolean DEFAULT false
) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    room bigint := replaces::integer + rules.room(
        (bounds -> 'capacity')::bigint, (bounds -> 'waiting_capacity')::bigint,
        jsonb_array_length(submitted)
    );
    stored jsonb;
    movements rules.movement[];
    keys text[];
BEGIN
    IF submitted @? '$[*].group' AND NOT replaces_in_group THEN
        submitted := rules.within_group_capacity(submitted, bounds);
    END IF;

    WITH new AS (
        SELECT *, greatest(now + coalesce(delay, 0), run_at) AS due
        FROM jsonb_to_recordset(submitted) AS new (
            id text, draft jsonb, meta text, note text, priority integer, key text, delay bigint,
            run_at bigint, "group" text, expires bigint, first_sent bigint
        )
        WHERE (SELECT seq FROM sluicegate.tasks WHERE id = new.id) IS NULL AND (
            (SELECT min(sent_at) FROM rules.aliases_by_time) IS NULL
            OR (SELECT id FROM rules.aliased WHERE alias = new.id) IS NULL
        ) LIMIT room
    ), timed AS (
        SELECT jsonb_object_agg(id, jsonb_build_array(due, due + expires, first_sent, CASE
            WHEN (run_at IS NULL OR first_sent IS NOT NULL) AND (due > now OR expires IS NOT NULL)
            THEN now END
        )) AS by_id
        FROM new WHERE due > now OR coalesce(expires, first_sent) IS NOT NULL
    ), written AS (
        INSERT INTO sluicegate.tasks (id, kind, priority, key, group_name, accepted_at, is_named,
            meta, note, input)
        SELECT id, draft ->> 'kind', coalesce(priority, 0), key, "group", now,
            draft -> 'is_named' IS NOT DISTINCT FROM 'true', meta, note, draft ->> 'input'
        FROM new ON CONFLICT (id) DO NOTHING
        RETURNING seq, id, kind, priority, key, group_name,
            octet_length(input) + coalesce(octet_length(note), 0) AS size
    ), placed AS (
        SELECT written.*, coalesce(due, now) AS run_at, (by_id -> id ->> 1)::bigint AS expires_at,
            (by_id -> id ->> 2)::bigint AS first_sent, (by_id -> id ->> 3)::bigint AS timed_at,
            staged | CASE WHEN due > now THEN {TIME} ELSE 0 END
                | CASE WHEN key IS NULL THEN 0 ELSE {KEY} END AS blockers
        FROM written, timed, CAST(by_id -> id -> 0 AS bigint) AS due
    ), queued AS (
        INSERT INTO sluicegate.live (seq, kind, blockers, rank, key, group_name, size, run_at,
            expires_at, first_sent, timed_at)
        SELECT seq, kind, blockers, -2::bigint * priority, key, group_name, size, run_at,
            expires_at, first_sent, timed_at
        FROM placed
    )
    SELECT coalesce(jsonb_object_agg(id, blockers), '{}'), array_agg(
            rules.moved(kind, NULL, 'Queued', blockers, -2::bigint * priority, seq, group_name)
        ), array_agg(key) FILTER (WHERE key IS NOT NULL)
    INTO stored, movements, keys FROM placed;

    IF staged = 0 THEN
        PERFORM rules.move(movements), rules.pass_keys(keys);
    ELSE
        PERFORM nextval('sluicegate.stagings') FROM jsonb_object_keys(stored);
    END IF;
    RETURN stored;
END $$;

-- What a ready task of each submitted kind waits for, unless that is a node.
CREATE FUNCTION rules.waits_of_kinds(submitted jsonb) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_object_agg(submitted_kind, reason), '{}')
        FROM (
            SELECT DISTINCT value #>> '{draft,kind}' AS submitted_kind
            FROM jsonb_array_elements(submitted)
        ) AS kinds, coalesce((
            SELECT 'paused' FROM sluicegate.limits
            WHERE NOT is_group AND name = submitted_kind AND is_paused
        ), (SELECT max(reason) FROM rules.kind_waits WHERE kind = submitted_kind)) AS reason
        WHERE reason IS NOT NULL
    );
END $$;

-- An id that a caller's open transaction has staged would block the insert, so its task is answered
-- as `contended`. Finding each costs a short wait, so after ten the rest of the tasks get that
-- answer untried.
CREATE FUNCTION rules.admit(me text, body jsonb, now bigint) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    submitted jsonb := body -> 'tasks';
    bounds jsonb := body - 'tasks';
    own_waits json := '{}';
    full_groups json := '{}';
    known text[] := '{}';
    aliases json := '{}';
    parts jsonb[] := ARRAY[submitted];
    part jsonb;
    task jsonb;
    alone record;
    stored jsonb := '{}';
    backlogs jsonb := '{}';
    contended text[] := '{}';
BEGIN
    -- A lock on a whole table is waited for as usual, and first, so that the short timeout below
    -- never mistakes it for a contended id.
    LOCK TABLE sluicegate.tasks, sluicegate.live, sluicegate.lanes IN ROW EXCLUSIVE MODE;
    PERFORM rules.wait_for_staging();
    IF (body -> 'may_stage')::boolean THEN  -- With no node running, nothing else would count them.
        PERFORM rules.count_oldest_staged();
    END IF;
    SET LOCAL lock_timeout = '10ms';
    IF submitted @? '$[*].debounce' OR submitted @? '$[*].unique' THEN
        parts := rules.in_parts(submitted);
    END IF;
    FOREACH part IN ARRAY parts LOOP
        IF (part -> 0 ?| '{debounce,unique}') IS NOT TRUE AND cardinality(contended) < 10 THEN
            BEGIN
                stored := stored || rules.insert_tasks(part, bounds, 0, now);
                CONTINUE;
            EXCEPTION WHEN lock_not_available THEN
                NULL;  -- The loop below finds which ids are held.
            END;
        END IF;
        FOR task IN SELECT jsonb_array_elements(part) LOOP
            BEGIN
                IF cardinality(contended) >= 10 THEN
                    RAISE lock_not_available;
                END IF;
                alone := rules.insert_alone(task, bounds, now);
                stored := stored || alone.stored;
                backlogs := backlogs || alone.backlog;
            EXCEPTION WHEN lock_not_available THEN
                contended := contended || (task ->> 'id');
            END;
        END LOOP;
    END LOOP;

    SET LOCAL lock_timeout = '3s';

    IF submitted @? '$[*].key' OR submitted @? '$[*].group' THEN
        -- A task that a later one in this batch has superseded is shown as waiting for its time.
        SELECT stored || coalesce(jsonb_object_agg(id, coalesce(blockers, {TIME})), '{}'), coalesce(
            json_object_agg(id, json_build_array(reason, ahead, run_at))
                FILTER (WHERE blockers IS NOT NULL), '{}'
        ) INTO stored, own_waits
        FROM sluicegate.tasks LEFT JOIN rules.waits AS own ON own.seq = ANY (ARRAY[tasks.seq])
        WHERE id = ANY (array(SELECT jsonb_object_keys(stored)))
            AND coalesce(key, group_name) IS NOT NULL;
    END IF;

    IF (SELECT count(*) FROM jsonb_object_keys(stored)) < jsonb_array_length(submitted) THEN
        SELECT coalesce(array_agg(sent) FILTER (WHERE is_known OR leads_to IS NOT NULL), '{}'),
            coalesce(json_object_agg(sent, leads_to) FILTER (WHERE leads_to IS NOT NULL), '{}'),
            coalesce(json_object_agg(its_group, capacity) FILTER (
                WHERE room <= 0 AND NOT is_known AND leads_to IS NULL
            ), '{}')
        INTO known, aliases, full_groups FROM (
            SELECT value ->> 'id' AS sent, value ->> 'group' AS its_group,
                (SELECT true FROM sluicegate.tasks WHERE id = value ->> 'id') IS TRUE AS is_known,
                (SELECT id FROM rules.aliased WHERE alias = value ->> 'id') AS leads_to
            FROM jsonb_array_elements(submitted) WHERE NOT stored ? (value ->> 'id') OFFSET 0
        ) AS others
            LEFT JOIN rules.group_capacity(its_group, bounds) ON true;
    END IF;

    RETURN json_build_object(
        'stored', stored, 'contended', contended, 'known', known, 'aliases', aliases,
        'full_groups', full_groups, 'own_waits', own_waits, 'backlogs', backlogs,
        'too_many_wait', (
            SELECT sum(sleeping) >= (bounds -> 'waiting_capacity')::bigint FROM sluicegate.lanes
        ) IS TRUE,
        'waits', rules.waits_of_kinds(submitted)
    );
END $$;
