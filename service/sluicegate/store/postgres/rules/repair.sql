-- Forgets the record at the place `cut` and all that were made later. It touches no child, so its
-- work is bounded by the limits of one journal.
CREATE FUNCTION rules.forget_from(task bigint, cut bigint, is_held boolean) RETURNS void
LANGUAGE plpgsql STRICT AS $$
DECLARE
    fired jsonb;
BEGIN
    PERFORM rules.return_unseen_signals(task, cut, is_held);

    PERFORM rules.count_descendants(task, -CASE WHEN min(place) < cut
        THEN sum(total) FILTER (WHERE place >= cut)
        ELSE (SELECT descendants FROM sluicegate.journals WHERE seq = task) END
    ) FROM sluicegate.records WHERE seq = task AND total IS NOT NULL;

    DELETE FROM sluicegate.cancels WHERE parent = task AND record = ANY (array(
        SELECT name FROM sluicegate.records WHERE seq = task AND place >= cut AND total IS NOT NULL
    ));

    -- An undo stays registered, as its work was done. An earlier wait that was given up after the
    -- cut becomes void, as the call that beat it may be forgotten.
    UPDATE sluicegate.records SET is_void = true WHERE seq = task
        AND CASE type WHEN 'undo' THEN place >= cut ELSE is_given_up AND change > cut END;
    DELETE FROM sluicegate.records
    WHERE seq = task AND (place >= cut OR type = 'result') AND type <> 'undo';

    -- A timeout starts anew, unless a `turn` record that is kept says that it fired.
    SELECT coalesce(jsonb_object_agg(value::json ->> 0, true), '{}') INTO fired
    FROM sluicegate.records WHERE seq = task AND type = 'turn' AND NOT is_void AND value IS NOT NULL;
    DELETE FROM sluicegate.records
    WHERE seq = task AND type = 'timeout' AND fired -> (name || ' ' || number) IS NULL;
END $$;

-- Queues a held task for a new attempt.
CREATE FUNCTION rules.release(task bigint, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    held record;
    movement rules.movement;
BEGIN
    SELECT state, wait_reason, wait_detail, cleanup INTO held FROM sluicegate.live WHERE seq = task;
    IF held.wait_reason IS NOT NULL THEN
        PERFORM rules.end_attempts(jsonb_build_array(jsonb_build_object(
            'seq', task, 'outcome', 'cancelled', 'cleanup', held.cleanup,
            'error',
            json_build_object('type', 'Held', 'message', coalesce(held.wait_detail, ''))::text
        )), now);
    END IF;

    WITH queued AS (
        UPDATE sluicegate.live SET run_at = now, retried_at = now, held_claim = NULL,
            state = CASE WHEN parent IS NULL THEN 'Queued' ELSE 'QueuedChild' END,
            blockers = blockers & ~({TIME} | {TREE} | {SUSPECT}), wait_reason = NULL,
            wait_detail = NULL, failures = 0, crashes = 0, error = NULL, expires_at = NULL,
            first_sent = NULL
        WHERE seq = task
        RETURNING rules.moved(kind, held.state, state, blockers, rank, seq, group_name) AS moved
    )
    SELECT (moved).* INTO movement FROM queued;
    PERFORM rules.move(ARRAY[movement]);
END $$;

CREATE FUNCTION rules.try_to_repair(given jsonb, now bigint) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    step text := given ->> 'from_step';
    new_input text := given #>> '{draft,input}';
    task bigint;
    takes_the_input boolean;
    is_held boolean;
    cut bigint;
BEGIN
    SELECT seq, kind = given #>> '{draft,kind}' AND record IS NULL INTO task, takes_the_input
    FROM sluicegate.tasks WHERE id = given ->> 'id';
    is_held := (SELECT {WAS_JUST_HELD} FROM sluicegate.live WHERE seq = task) IS TRUE;
    cut := (
        SELECT max(place) FROM sluicegate.records WHERE seq = task AND name = step AND {IS_VISIBLE}
    );

    IF (SELECT {IS_BEING_TRIED} FROM sluicegate.live WHERE seq = task) THEN
        RETURN 'being_tried';
    ELSIF NOT (is_held OR rules.retryable(ARRAY[given ->> 'id']) <> '{}')
        OR (SELECT min(undo) FROM sluicegate.failed_undos WHERE ancestor = task) IS NOT NULL
        OR (new_input IS NOT NULL AND NOT takes_the_input)
    THEN
        RETURN 'refused';
    ELSIF step IS NULL THEN
        NULL;
    ELSIF cut IS NULL THEN
        RETURN 'no_such_step';
    ELSIF (SELECT has_undone FROM sluicegate.journals WHERE seq = task) THEN
        RETURN 'undone';
    ELSIF (SELECT max(unfinished) FROM sluicegate.records WHERE seq = task AND place >= cut) > 0 THEN
        RETURN 'has_children';
    END IF;

    PERFORM rules.forget_from(task, cut, is_held);
    IF is_held THEN
        PERFORM rules.release(task, now);
    ELSE
        PERFORM rules.requeue_ended(ARRAY[task], now, now);
    END IF;
    IF new_input IS NOT NULL THEN
        PERFORM rules.set_input(
            task, new_input, given #> '{draft,is_named}' IS NOT DISTINCT FROM 'true'
        );
        UPDATE sluicegate.journals SET new_input_at = changes WHERE seq = task;
    END IF;
    PERFORM rules.note_retries(ARRAY[task], step, new_input IS NOT NULL, now);
    RETURN 'queued';
END $$;

CREATE FUNCTION rules.repair(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN to_json(array(
        SELECT rules.try_to_repair(value, now) FROM jsonb_array_elements(body -> 'repairs')
    ));
END $$;
