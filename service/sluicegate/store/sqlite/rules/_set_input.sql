-- Gives an unfinished task another input. The first is kept, and counts in the task's size.
CREATE TEMP VIEW set_input (seq, input, is_named) AS SELECT NULL, NULL, NULL;

CREATE TEMP TRIGGER set_input INSTEAD OF INSERT ON set_input BEGIN
    UPDATE live SET size = size + length(CAST(new.input AS BLOB)) - (
        SELECT iif(first_input IS NULL, 0, length(CAST(input AS BLOB)))
        FROM tasks WHERE seq = new.seq
    ) WHERE seq = new.seq;

    UPDATE tasks SET input = new.input, is_named = new.is_named,
        first_input = coalesce(first_input, input),
        first_is_named = coalesce(first_is_named, is_named)
    WHERE seq = new.seq;
END;
