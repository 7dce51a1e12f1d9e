-- Updates the parents of children and undos that have ended. All are counted before any sibling is
-- cancelled, so their order means nothing.
CREATE FUNCTION rules.update_parents(seqs bigint[], now bigint) RETURNS void
LANGUAGE plpgsql STRICT AS $$
DECLARE
    ended record;
    children_left integer;
BEGIN
    FOR ended IN
        SELECT parent, record AS name, array_agg(seq) AS seqs,
            array_agg(seq) FILTER (WHERE state = 'Succeeded') AS succeeded,
            min(seq) FILTER (WHERE state <> 'Succeeded' AND NOT is_dropped) AS first_failure,
            max(greatest({CLEANUP_RANK}, worst_cleanup)) AS cleanup,
            bool_or(tree_has_undone) IS TRUE AS has_undone
        FROM (
            SELECT tasks.seq, parent, record, is_dropped, state, cleanup, worst_cleanup,
                tree_has_undone
            FROM sluicegate.tasks
                JOIN sluicegate.endings ON endings.seq = ANY (ARRAY[tasks.seq])
                LEFT JOIN sluicegate.journals ON journals.seq = ANY (ARRAY[tasks.seq])
            WHERE tasks.seq = ANY (seqs) OFFSET 0
        ) AS child GROUP BY parent, record
    LOOP
        UPDATE sluicegate.journals SET children = children - cardinality(ended.seqs),
            worst_cleanup = greatest(worst_cleanup, ended.cleanup),
            tree_has_undone = tree_has_undone OR ended.has_undone
        WHERE seq = ended.parent RETURNING children INTO children_left;

        IF ended.name IS NULL THEN
            PERFORM rules.undos_ended(ended.seqs, ended.succeeded);
        ELSE
            PERFORM rules.pass_undos(ended.succeeded), rules.children_ended(
                ended.parent, ended.name, cardinality(ended.seqs), ended.first_failure, now
            );
        END IF;

        IF children_left = 0 THEN
            DELETE FROM sluicegate.cancels WHERE parent = ended.parent;

            PERFORM rules.complete(seq, name, number, now) FROM sluicegate.records
            WHERE (seq, name, number) = (ended.parent, '', 0) AND ended_at IS NULL;

            UPDATE sluicegate.live SET blockers = blockers | {REVIEW}
            WHERE seq = ended.parent AND verdict IS NOT NULL AND NOT {IS_CLAIMED};
        END IF;
    END LOOP;
END $$;

-- Hands each of these children's newest undo to its parent.
CREATE FUNCTION rules.pass_undos(seqs bigint[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    UPDATE sluicegate.undos SET owner = (SELECT parent FROM sluicegate.tasks WHERE seq = owner)
    WHERE number = ANY (array(
        SELECT (SELECT max(number) FROM sluicegate.undos WHERE owner = child)
        FROM unnest(seqs) AS child
    )) AND NOT is_dropped;
END $$;

-- Counts ended children in the record that made them. If their parent has a verdict, it has
-- cancelled them, so the record becomes void and a retry runs them again. Otherwise the first
-- failure of a map that fails fast cancels the rest.
CREATE FUNCTION rules.children_ended(
    task bigint, its_name text, how_many integer, failure bigint, now bigint
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    is_cut_short boolean := (SELECT verdict FROM sluicegate.live WHERE seq = task) IS NOT NULL;
    after record;
BEGIN
    UPDATE sluicegate.records SET unfinished = unfinished - how_many,
        has_failed = has_failed OR failure IS NOT NULL,
        first_failure = coalesce(first_failure, failure), is_void = is_void OR is_cut_short,
        requeued_to = CASE WHEN NOT is_cut_short THEN requeued_to END
    WHERE (seq, name, number) = (task, its_name, 0)
    RETURNING first_child, last_child, fails_fast AND first_failure = failure AS stops_the_rest,
        {CHILDREN_ARE_DONE} AS is_done
    INTO after;

    IF after.is_done THEN
        PERFORM rules.complete(task, its_name, 0, now);
    ELSIF after.stops_the_rest AND NOT is_cut_short THEN
        INSERT INTO sluicegate.cancels (parent, record, reached, last_child, asked_at)
        VALUES (task, its_name, after.first_child - 1, after.last_child, now)
        ON CONFLICT DO NOTHING;
    END IF;
END $$;

-- Lists each undo that has failed under all of its ancestors, and unlists those that have
-- succeeded.
CREATE FUNCTION rules.undos_ended(undos bigint[], succeeded bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    ancestors bigint[];
BEGIN
    WITH unlisted AS (DELETE FROM sluicegate.failed_undos WHERE undo = ANY (undos) RETURNING ancestor)
    SELECT array_agg(ancestor) INTO ancestors FROM unlisted;
    PERFORM rules.stop_keeping(ancestors);

    WITH RECURSIVE above (seq, undo) AS (
        SELECT parent, seq FROM sluicegate.tasks
        WHERE seq = ANY (undos) AND seq <> ALL (coalesce(succeeded, '{}'))
        UNION ALL SELECT (SELECT parent FROM sluicegate.tasks WHERE seq = above.seq), undo
        FROM above WHERE seq IS NOT NULL
    )
    INSERT INTO sluicegate.failed_undos (ancestor, undo) SELECT * FROM above WHERE seq IS NOT NULL;
END $$;
