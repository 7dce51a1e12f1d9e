-- A field that a change leaves out stays as it is.
CREATE FUNCTION rules.steer(me text, body jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    given jsonb;
    its sluicegate.limits;
    starts_name text;
    answers json[] := '{}';
    noted text := rules.note_news();
BEGIN
    FOR given IN SELECT jsonb_array_elements(body -> 'changes') LOOP
        DELETE FROM sluicegate.limits
        WHERE (is_group, name) = ((given -> 'is_group')::boolean, given ->> 'name')
        RETURNING * INTO its;
        its := jsonb_populate_record(its, given);
        its.is_paused := its.is_paused IS TRUE;
        IF its.is_paused OR coalesce(its.max_running, its.max_starts, its.capacity) IS NOT NULL THEN
            INSERT INTO sluicegate.limits SELECT its.*;
        END IF;

        -- Starts that were counted under a longer period must not delay tasks under the new rate.
        starts_name := CASE WHEN its.is_group THEN ' ' ELSE '' END || its.name;
        UPDATE sluicegate.starts SET frees_at = least(frees_at, now + coalesce(
            its.period, (SELECT max(period) FROM sluicegate.node_kinds WHERE kind = starts_name), 0
        )) WHERE kind = starts_name AND given ? 'period';

        PERFORM rules.hold_groups(ARRAY[its.name]) WHERE its.is_group;
        answers := answers || json_build_array(
            its.is_group::integer, its.name, its.is_paused::integer, its.max_running,
            its.max_starts, its.period, its.capacity
        );
    END LOOP;
    RETURN to_json(answers);
END $$;
