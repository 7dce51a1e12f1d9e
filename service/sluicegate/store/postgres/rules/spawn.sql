-- Adds children, or an undo if they have no name. Returns their first and last sequence numbers.
CREATE FUNCTION rules.add_children(
    task bigint, its_name text, children_given jsonb, inherits_priority boolean, now bigint,
    OUT first_seq bigint, OUT last_seq bigint
) LANGUAGE plpgsql AS $$
DECLARE
    above record;
    movements rules.movement[];
BEGIN
    SELECT priority, coalesce(root, seq) AS root, level, group_name,
        (SELECT group_name FROM sluicegate.live WHERE seq = task AND its_name IS NOT NULL)
            AS bound_by
    INTO above FROM sluicegate.tasks WHERE seq = task;

    WITH written AS (
        INSERT INTO sluicegate.tasks (id, kind, priority, accepted_at, parent, root, level, record,
            is_named, meta, note, input, group_name)
        SELECT id, draft ->> 'kind',
            CASE WHEN inherits_priority THEN above.priority ELSE coalesce(priority, 0) END,
            now, task, above.root, above.level + 1, its_name,
            draft -> 'is_named' IS NOT DISTINCT FROM 'true', meta, note, draft ->> 'input',
            above.group_name
        FROM jsonb_to_recordset(children_given)
            AS new (id text, draft jsonb, meta text, note text, priority integer)
        RETURNING seq, kind, priority, octet_length(input) + coalesce(octet_length(note), 0) AS size
    ), queued AS (
        -- The children of one record share their delay.
        INSERT INTO sluicegate.live (seq, kind, state, blockers, rank, size, run_at, parent,
            group_name)
        SELECT seq, kind, 'QueuedChild', CASE WHEN due > now THEN {TIME} ELSE 0 END,
            -2::bigint * priority - 1, size, due, task, above.bound_by
        FROM written, greatest(
            now + coalesce((children_given #> '{0,delay}')::bigint, 0),
            (children_given #> '{0,run_at}')::bigint
        ) AS due
        RETURNING seq, rules.moved(kind, NULL, state, blockers, rank, seq, group_name) AS movement
    )
    SELECT array_agg(movement), min(seq), max(seq) INTO movements, first_seq, last_seq FROM queued;

    UPDATE sluicegate.journals SET children = children + jsonb_array_length(children_given)
    WHERE seq = task;
    PERFORM rules.move(movements);
END $$;

CREATE FUNCTION rules.try_to_spawn(given jsonb, now bigint) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    task bigint := given -> 'seq';
    its_name text := given ->> 'name';
    its_total integer := given -> 'total';
    added integer := 0;
    above record;
    before record;
    latest bigint;
    first_seq bigint;
    last_seq bigint;
    again bigint[];
    is_done boolean;
BEGIN
    SELECT coalesce(root, seq) AS root, level INTO above FROM sluicegate.tasks
    WHERE seq = task AND EXISTS (
        SELECT FROM sluicegate.live
        WHERE seq = task AND claim = (given -> 'claim')::integer AND state = 'Running'
    );
    IF NOT FOUND THEN
        RETURN 'refused';
    END IF;

    SELECT spawned, is_void, requeued_to, is_void AND requeued_to IS NULL AS starts_over,
        has_failed AND fails_fast AS is_stopped
    INTO before FROM sluicegate.records WHERE (seq, name, number) = (task, its_name, 0);
    IF FOUND THEN
        IF before.is_stopped AND NOT before.starts_over THEN
            UPDATE sluicegate.records SET is_void = false
            WHERE (seq, name, number) = (task, its_name, 0) AND is_void;
            RETURN 'stopped';
        END IF;
        latest := rules.note_change(task, 0);
    ELSIF above.level >= {LEVELS_IN_A_TREE} AND its_total > 0 THEN
        RETURN 'too_deep';
    ELSIF its_total
        + coalesce((SELECT descendants FROM sluicegate.journals WHERE seq = above.root), 0)
        >= {TASKS_IN_A_TREE}
    THEN
        RETURN 'too_many';
    ELSE
        latest := rules.note_change(task, 0);
        UPDATE sluicegate.journals SET descendants = descendants + its_total WHERE seq = above.root;
        INSERT INTO sluicegate.records (seq, name, number, type, place, change, started_at, total,
            spawned, unfinished, fails_fast, value)
        VALUES (task, its_name, 0, given ->> 'type', latest, latest, now, its_total, 0, 0,
            (given -> 'fails_fast')::boolean,
            CASE given ->> 'type' WHEN 'spawn' THEN given #>> '{tasks,0,id}' END);
    END IF;

    -- Only the first part of a void record forgets the old failures, and a part that is sent twice
    -- queues nothing the second time.
    IF before.is_void THEN
        again := array(
            SELECT seq FROM sluicegate.tasks
            WHERE id = ANY (array(SELECT jsonb_array_elements_text(given -> 'again')))
                AND seq + 0 > coalesce(before.requeued_to, 0)
        );
        PERFORM rules.restart(again, now);

        UPDATE sluicegate.records SET ended_at = NULL, is_void = (given -> 'is_void')::boolean,
            has_failed = has_failed AND NOT before.starts_over,
            first_failure = CASE WHEN NOT before.starts_over THEN first_failure END,
            requeued_to = greatest(requeued_to, (SELECT max(each) FROM unnest(again) AS each), 0)
        WHERE (seq, name, number) = (task, its_name, 0);
    END IF;

    -- Children that were stored by a commit whose answer was lost are not stored again.
    IF coalesce(before.spawned, 0) = (given -> 'first')::integer AND given -> 'tasks' <> '[]' THEN
        added := jsonb_array_length(given -> 'tasks');
        SELECT * INTO first_seq, last_seq FROM rules.add_children(
            task, its_name, given -> 'tasks', (given -> 'inherits_priority')::boolean, now
        );
    END IF;

    IF before.starts_over IS NOT FALSE OR added > 0 THEN  -- With no record before, it is null.
        PERFORM rules.forget_crashes(task);
    END IF;

    UPDATE sluicegate.records SET spawned = spawned + added, unfinished = unfinished + added,
        first_child = coalesce(first_child, first_seq), last_child = coalesce(last_seq, last_child),
        change = latest
    WHERE (seq, name, number) = (task, its_name, 0)
    RETURNING ended_at IS NULL AND {CHILDREN_ARE_DONE} INTO is_done;

    IF is_done THEN
        PERFORM rules.complete(task, its_name, 0, now);
    END IF;
    RETURN 'ok';
END $$;

CREATE FUNCTION rules.spawn(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN to_json(array(
        SELECT rules.try_to_spawn(value, now) FROM jsonb_array_elements(body -> 'groups')
    ));
END $$;
