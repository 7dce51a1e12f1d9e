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
            coalesce(priority, CASE WHEN inherits_priority THEN above.priority ELSE 0 END),
            now, task, above.root, above.level + 1, its_name,
            draft -> 'is_named' IS NOT DISTINCT FROM 'true', meta, note, draft ->> 'input',
            above.group_name
        FROM jsonb_to_recordset(children_given)
            AS new (id text, draft jsonb, meta text, note text, priority integer)
        RETURNING seq, kind, priority, octet_length(input) + coalesce(octet_length(note), 0) AS size
    ), queued AS (
        -- The children of one record share their delay.
        INSERT INTO sluicegate.live (seq, kind, state, blockers, rank, size, run_at, parent,
            group_name, timed_at)
        SELECT seq, kind, 'QueuedChild', CASE WHEN due > now THEN {TIME} ELSE 0 END,
            -2::bigint * priority - 1, size, due, task, above.bound_by,
            CASE WHEN due > now AND children_given #>> '{0,run_at}' IS NULL THEN now END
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

-- Gives ended tasks another input. Their records were made for the old one, so they start afresh,
-- as tasks do whose work has been undone.
CREATE FUNCTION rules.replace_input(seqs bigint[], new_input text, its_is_named boolean)
RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    UPDATE sluicegate.endings SET size = size + octet_length(new_input)
        - (SELECT octet_length(input) + coalesce(octet_length(first_input), 0)
            FROM sluicegate.tasks WHERE seq = endings.seq)
    WHERE seq = ANY (seqs);
    UPDATE sluicegate.tasks SET input = new_input, is_named = its_is_named, first_input = NULL,
        first_is_named = NULL
    WHERE seq = ANY (seqs);
    UPDATE sluicegate.journals SET has_undone = true WHERE seq = ANY (seqs);
END $$;

-- Queues some children of a void record again. Only the first part forgets the old failures, and a
-- part that is sent twice queues nothing the second time. A child whose undo has failed would do
-- its work twice, so its failure stands. `stuck` is the first such child.
CREATE FUNCTION rules.reopen(task bigint, its_name text, given jsonb, now bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    before record;
    stuck bigint;
    named bigint[] := array(
        SELECT seq FROM sluicegate.tasks
        WHERE id = ANY (array(SELECT jsonb_array_elements_text(given -> 'again')))
    );
    again bigint[];
BEGIN
    DELETE FROM sluicegate.cancels WHERE (parent, record) = (task, its_name);

    SELECT requeued_to, fails_fast, first_child INTO before FROM sluicegate.records
    WHERE (seq, name, number) = (task, its_name, 0);

    SELECT min(seq) INTO stuck FROM (
        SELECT seq, parent, record, is_dropped FROM sluicegate.tasks WHERE seq = ANY (array(
            SELECT ancestor FROM sluicegate.failed_undos
            WHERE undo = ANY (array(SELECT undo FROM sluicegate.failed_undos WHERE ancestor = task))
        )) OFFSET 0
    ) AS child
    WHERE parent = task AND record = its_name AND seq >= before.first_child AND NOT is_dropped
        AND (SELECT state FROM sluicegate.endings WHERE seq = child.seq) <> 'Succeeded';

    again := array(
        SELECT each FROM unnest(named) AS each
        WHERE each > coalesce(before.requeued_to, 0)
            AND NOT (before.fails_fast AND stuck IS NOT NULL)
            AND (SELECT state FROM sluicegate.endings WHERE seq = each) <> 'Succeeded'
            AND (SELECT min(undo) FROM sluicegate.failed_undos WHERE ancestor = each) IS NULL
    );
    PERFORM rules.replace_input(
        again, given #>> '{draft,input}', given #> '{draft,is_named}' IS NOT DISTINCT FROM 'true'
    );
    PERFORM rules.requeue_ended(
        again, greatest(now + (given -> 'delay')::bigint, (given ->> 'run_at')::bigint), now
    );
    UPDATE sluicegate.live SET timed_at = now
    WHERE given ->> 'run_at' IS NULL AND seq = ANY (again) AND run_at > now;

    UPDATE sluicegate.records SET ended_at = NULL, is_void = (given -> 'is_void')::boolean,
        has_failed = (has_failed AND requeued_to IS NOT NULL) OR stuck IS NOT NULL,
        first_failure = coalesce(CASE WHEN requeued_to IS NOT NULL THEN first_failure END, stuck),
        requeued_to = greatest(requeued_to, (SELECT max(each) FROM unnest(named) AS each), 0)
    WHERE (seq, name, number) = (task, its_name, 0);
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
    growth integer;
    dropped bigint[];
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

    SELECT total, spawned, is_void, is_void AND requeued_to IS NULL AS starts_over,
        has_failed AND fails_fast AS is_stopped
    INTO before FROM sluicegate.records WHERE (seq, name, number) = (task, its_name, 0);
    growth := its_total - coalesce(before.total, 0);
    IF before.is_stopped AND NOT before.starts_over THEN
        UPDATE sluicegate.records SET is_void = false
        WHERE (seq, name, number) = (task, its_name, 0) AND is_void;
        RETURN 'stopped';
    ELSIF growth > 0 AND above.level >= {LEVELS_IN_A_TREE} THEN
        RETURN 'too_deep';
    ELSIF growth > 0 AND growth
        + coalesce((SELECT descendants FROM sluicegate.journals WHERE seq = above.root), 0)
        >= {TASKS_IN_A_TREE}
    THEN
        RETURN 'too_many';
    END IF;

    latest := rules.note_change(task, 0);
    PERFORM rules.count_descendants(task, growth);
    IF before.total IS NULL THEN
        INSERT INTO sluicegate.records (seq, name, number, type, place, change, started_at, total,
            spawned, unfinished, fails_fast)
        VALUES (task, its_name, 0, given ->> 'type', latest, latest, now, its_total, 0, 0,
            (given -> 'fails_fast')::boolean);
    END IF;

    IF given -> 'dropped' <> '[]' THEN
        UPDATE sluicegate.records SET has_dropped = true
        WHERE (seq, name, number) = (task, its_name, 0);
        WITH marked AS (
            UPDATE sluicegate.tasks SET is_dropped = true
            WHERE id = ANY (array(SELECT jsonb_array_elements_text(given -> 'dropped')))
            RETURNING seq
        )
        SELECT array_agg(seq) INTO dropped FROM marked;
        PERFORM rules.cancel_tasks(dropped, now);
    END IF;
    IF before.is_void THEN
        PERFORM rules.reopen(task, its_name, given, now);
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
        change = latest, total = its_total, ended_at = CASE WHEN growth <= 0 THEN ended_at END,
        digest = given ->> 'digest', version = given ->> 'version',
        value = CASE WHEN type = 'spawn' AND added > 0 THEN given #>> '{tasks,0,id}' ELSE value END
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
