-- Updates the lanes' counts and heads when tasks of one kind and group go from one state to
-- another. A NULL state is outside the store. If any of them became ready, `rank` and `seq` are the
-- lowest among those.
CREATE TEMP VIEW move (kind, source, target, tasks, rank, seq, group_name) AS
SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL;

CREATE TEMP TRIGGER move INSTEAD OF INSERT ON move BEGIN
    INSERT OR IGNORE INTO lanes (kind) VALUES (new.kind);

    UPDATE lanes SET
        head_rank = iif(new.group_name IS NULL,
            coalesce(min(head_rank, new.rank), head_rank, new.rank), head_rank),
        head_seq = iif(new.group_name IS NULL,
            coalesce(min(head_seq, new.seq), head_seq, new.seq), head_seq),
        queued = queued + new.tasks * ((new.target IS 'Queued') - (new.source IS 'Queued')),
        queued_children = queued_children
            + new.tasks * ((new.target IS 'QueuedChild') - (new.source IS 'QueuedChild')),
        running = running + new.tasks * ((new.target IS 'Running') - (new.source IS 'Running')),
        cancelling = cancelling
            + new.tasks * ((new.target IS 'Cancelling') - (new.source IS 'Cancelling')),
        waiting = waiting + new.tasks * ((new.target IS 'Waiting') - (new.source IS 'Waiting')),
        sleeping = sleeping
            + new.tasks * ((new.target IS 'Sleeping') - (new.source IS 'Sleeping')),
        waiting_children = waiting_children
            + new.tasks * ((new.target IS 'WaitingChild') - (new.source IS 'WaitingChild')),
        unwinding = unwinding
            + new.tasks * ((new.target IS 'Unwinding') - (new.source IS 'Unwinding')),
        succeeded = succeeded
            + new.tasks * ((new.target IS 'Succeeded') - (new.source IS 'Succeeded')),
        failed = failed + new.tasks * ((new.target IS 'Failed') - (new.source IS 'Failed')),
        cancelled = cancelled
            + new.tasks * ((new.target IS 'Cancelled') - (new.source IS 'Cancelled'))
    WHERE kind = new.kind;
END;
