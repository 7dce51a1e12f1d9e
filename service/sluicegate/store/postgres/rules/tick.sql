CREATE TYPE rules.new_tick AS (
    name text, version text, task text, seen bigint, settled_at bigint, next_at bigint,
    due_at bigint, following bigint, skipped bigint, skipped_at bigint, ran text, outcome text
);

-- Moves a schedule on, or notes what holds its tick up.
CREATE FUNCTION rules.advance_schedule(tick rules.new_tick, now bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    has_run boolean := tick.outcome IN ('submitted', 'known');
BEGIN
    IF tick.seen IS NULL THEN
        UPDATE sluicegate.schedules SET last_at = now, last_task = tick.task
        WHERE name = tick.name AND tick.outcome = 'submitted';
        RETURN;
    END IF;
    UPDATE sluicegate.schedules SET
        last_at = CASE WHEN has_run THEN tick.next_at ELSE last_at END,
        last_task = CASE WHEN has_run THEN tick.task ELSE last_task END,
        settled_at = CASE WHEN has_run THEN tick.next_at ELSE tick.settled_at END,
        next_at = CASE WHEN has_run THEN tick.following ELSE tick.next_at END,
        due_at = CASE WHEN has_run THEN tick.following ELSE tick.due_at END,
        held_by = CASE WHEN tick.outcome IN ('last_run', 'capacity') THEN tick.outcome END,
        tried_at = now, skipped = greatest(skipped + tick.skipped, 0),
        ran = CASE WHEN has_run THEN tick.ran ELSE ran END,
        skipped_at = coalesce(tick.skipped_at, CASE WHEN skipped_at <= now THEN skipped_at END),
        skipped_for = CASE
            WHEN tick.skipped_at IS NULL THEN skipped_for
            WHEN tick.skipped_at = next_at THEN coalesce(held_by, 'late')
            ELSE 'late'
        END
    WHERE name = tick.name;
END $$;

CREATE FUNCTION rules.tick(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    tick rules.new_tick;
    ticks rules.new_tick[] := '{}';
    may_run jsonb;
    admitted json;
BEGIN
    FOR tick IN SELECT * FROM jsonb_populate_recordset(NULL::rules.new_tick, body -> 'ticks') LOOP
        SELECT CASE
            WHEN tick.task IS NULL THEN 'planned'
            WHEN EXISTS (SELECT FROM sluicegate.tasks WHERE id = tick.task) THEN 'known'
            WHEN (SELECT holder FROM rules.key_queue('{SCHEDULE_KEY}' || tick.name)) IS NOT NULL
                THEN 'last_run'
        END INTO tick.outcome
        -- A tick counts only if the schedule is still as the node read it.
        FROM sluicegate.schedules WHERE name = tick.name AND version = tick.version AND (
            tick.seen IS NULL OR settled_at = tick.seen AND NOT is_paused
            AND (origin = 'set'
                OR EXISTS (SELECT FROM sluicegate.declarers WHERE name = tick.name AND node = me))
            AND (tick.task IS NULL OR now < tick.next_at + catch_up)
        );
        IF FOUND THEN
            ticks := ticks || tick;
        END IF;
    END LOOP;

    SELECT jsonb_object_agg(task, true) INTO may_run FROM unnest(ticks) WHERE outcome IS NULL;
    admitted := rules.admit(me, jsonb_set(body -> 'admit', '{tasks}', to_jsonb(array(
        SELECT value FROM jsonb_array_elements(body #> '{admit,tasks}')
        WHERE may_run ? (value ->> 'id')
    ))), now);

    FOR number IN 1 .. cardinality(ticks) LOOP
        tick := ticks[number];
        tick.outcome := coalesce(
            tick.outcome, (SELECT 'submitted' FROM sluicegate.tasks WHERE id = tick.task), 'capacity'
        );
        ticks[number] := tick;
        PERFORM rules.advance_schedule(tick, now);
    END LOOP;

    RETURN json_build_object(
        'outcomes', (SELECT coalesce(json_object_agg(name, outcome), '{}') FROM unnest(ticks)),
        'admitted', admitted
    );
END $$;
