-- Gives an unfinished task another input. The first is kept, and counts in the task's size.
CREATE FUNCTION rules.set_input(task bigint, new_input text, its_is_named boolean) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
    UPDATE sluicegate.live SET size = size + octet_length(new_input) - (
        SELECT CASE WHEN first_input IS NULL THEN 0 ELSE octet_length(input) END
        FROM sluicegate.tasks WHERE seq = task
    ) WHERE seq = task;

    UPDATE sluicegate.tasks SET input = new_input, is_named = its_is_named,
        first_input = coalesce(first_input, input),
        first_is_named = coalesce(first_is_named, is_named)
    WHERE seq = task;
END $$;
