-- Takes the next step for each task that has a verdict and no node. It waits while it has a child.
-- Then it is queued again, or starts its newest undo or, when it has none left, ends.
CREATE FUNCTION rules.review(seqs bigint[], now bigint) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    again bigint[];
    undoing bigint[];
    ending bigint[];
    waiting bigint[];
BEGIN
    SELECT array_agg(seq) FILTER (WHERE step = 'again'),
        array_agg(seq ORDER BY seq) FILTER (WHERE step = 'undo'),
        array_agg(seq) FILTER (WHERE step = 'end'), array_agg(seq) FILTER (WHERE step <> 'end')
    INTO again, undoing, ending, waiting FROM (
        SELECT seq, CASE
            WHEN (SELECT children FROM sluicegate.journals WHERE seq = live.seq) > 0 THEN 'wait'
            WHEN verdict = 'Queued' THEN 'again'
            WHEN NOT (
                SELECT is_dropped FROM sluicegate.undos
                WHERE number = (SELECT max(number) FROM sluicegate.undos WHERE owner = live.seq)
            ) THEN 'undo'
            ELSE 'end'
        END AS step
        FROM sluicegate.live WHERE seq = ANY (seqs) AND verdict IS NOT NULL AND NOT {IS_CLAIMED}
        OFFSET 0
    ) AS reviewed;

    IF waiting IS NOT NULL THEN
        UPDATE sluicegate.live SET blockers = blockers & ~{REVIEW} WHERE seq = ANY (waiting);
    END IF;
    PERFORM rules.queue_again(again, now), rules.start_undos(undoing, now),
        rules.finish(ending, now);
END $$;

CREATE FUNCTION rules.queue_again(seqs bigint[], now bigint) RETURNS void
LANGUAGE plpgsql STRICT AS $$
DECLARE
    movements rules.movement[];
BEGIN
    WITH queued AS (
        UPDATE sluicegate.live SET verdict = NULL, wait_reason = NULL,
            state = CASE WHEN parent IS NULL THEN 'Queued' ELSE 'QueuedChild' END,
            blockers = blockers & ~{TREE} | CASE WHEN run_at > now THEN {TIME} ELSE 0 END
        WHERE seq = ANY (seqs)
        RETURNING rules.moved(
            kind, CASE WHEN parent IS NULL THEN 'Waiting' ELSE 'WaitingChild' END, state, blockers,
            rank, seq, group_name
        ) AS movement
    )
    SELECT array_agg(movement) INTO movements FROM queued;

    UPDATE sluicegate.journals SET worst_cleanup = 0 WHERE seq = ANY (seqs);
    PERFORM rules.move(movements);
END $$;

CREATE FUNCTION rules.start_undos(seqs bigint[], now bigint) RETURNS void
LANGUAGE plpgsql STRICT AS $$
DECLARE
    task bigint;
    undo jsonb;
    its_task bigint;
    its_name text;
BEGIN
    FOREACH task IN ARRAY seqs LOOP
        DELETE FROM sluicegate.undos
        WHERE number = (SELECT max(number) FROM sluicegate.undos WHERE owner = task)
        RETURNING jsonb_build_object(
            'id', lpad(to_hex(now / 1000), 12, '0') || left(md5(gen_random_uuid()::text), 20),
            'draft', jsonb_build_object('kind', kind, 'input', input, 'is_named', is_named),
            'meta', (SELECT meta FROM sluicegate.tasks WHERE seq = task)
        ), added_by, added_as INTO undo, its_task, its_name;
        PERFORM rules.add_children(task, NULL, jsonb_build_array(undo), true, now);

        UPDATE sluicegate.records
        SET first_child = (SELECT seq FROM sluicegate.tasks WHERE id = undo ->> 'id' COLLATE "C")
        WHERE (seq, name, number) = (its_task, its_name, 0);

        -- The next undo comes up the way that this one did.
        WHILE its_task <> task LOOP
            PERFORM rules.pass_undos(ARRAY[its_task]);
            its_task := (SELECT parent FROM sluicegate.tasks WHERE seq = its_task);
        END LOOP;
    END LOOP;

    UPDATE sluicegate.journals SET has_undone = true, tree_has_undone = true WHERE seq = ANY (seqs);
    UPDATE sluicegate.live SET wait_reason = 'undo' WHERE seq = ANY (seqs);
END $$;

CREATE FUNCTION rules.finish(seqs bigint[], now bigint) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    movements rules.movement[];
    keys text[];
    children bigint[];
BEGIN
    WITH ended AS (
        DELETE FROM sluicegate.live WHERE seq = ANY (seqs)
        RETURNING seq, kind, state, verdict, key, parent, claim, attempt, size, run_at, started_at,
            cleanup, error, group_name
    ), stored AS (
        INSERT INTO sluicegate.endings (seq, kind, state, claim, attempt, size, run_at, started_at,
            ended_at, is_child, cleanup, error, error_type)
        SELECT seq, kind, verdict, claim, attempt, size, run_at, started_at, now,
            parent IS NOT NULL,
            (ARRAY['finished', 'killed', 'unknown'])[greatest(
                {CLEANUP_RANK},
                (SELECT worst_cleanup FROM sluicegate.journals WHERE seq = ended.seq)
            )],
            error, sluicegate.error_key(sluicegate.error_type(error))
        FROM ended
    )
    SELECT array_agg(rules.moved(kind, state, verdict, in_group => group_name)),
        array_agg(key) FILTER (WHERE key IS NOT NULL),
        array_agg(seq) FILTER (WHERE parent IS NOT NULL)
    INTO movements, keys, children FROM ended;

    PERFORM rules.move(movements), rules.pass_keys(keys), rules.add_announcements(seqs),
        rules.update_parents(children, now);
END $$;

-- Ends tasks that have never started, and so have no children or undos.
CREATE FUNCTION rules.end_unstarted(seqs bigint[], its_verdict text, its_error text, now bigint)
RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    PERFORM rules.count_staged(array(
        SELECT seq FROM sluicegate.live WHERE seq = ANY (seqs) AND blockers & {STAGED} > 0
    ));
    UPDATE sluicegate.live SET verdict = its_verdict, error = its_error WHERE seq = ANY (seqs);
    PERFORM rules.finish(seqs, now);
END $$;
