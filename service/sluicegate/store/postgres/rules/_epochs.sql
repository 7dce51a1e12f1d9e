-- While any snapshot is open, as `pg_dump` or a report holds one, PostgreSQL keeps every old version
-- of a row, and a scan has to step over each of them. Two things keep the rules from slowing down.
--
-- A row that is updated all the time has an `epoch` in its key. A new epoch gives the row a new key,
-- and so leaves its old versions where no lookup goes.
--
-- An index that is emptied from one end has a *mark*, before which it has no live entry. Scans start
-- there. A new epoch raises the marks, and a trigger lowers one if a task is put before it.
--
-- An epoch begins only when the store's row has had to leave its page, which shows that old versions
-- are being kept. So with no such snapshot there are no epochs, and the marks stay where they are.

CREATE VIEW rules.staged AS SELECT * FROM sluicegate.live
WHERE blockers & {STAGED} <> 0;

-- Counts a commit, and loads the marks for it. `marks_before` is what the store has.
CREATE FUNCTION rules.count_commit(now bigint, OUT number bigint, OUT marks_before text)
LANGUAGE plpgsql AS $$
DECLARE
    is_epoch_over boolean;
BEGIN
    UPDATE sluicegate.store SET commits = commits + 1
    RETURNING commits, set_config('sluicegate.marks', marks::text, true),
        commits - epoch >= {SHORTEST_EPOCH} AND (ctid::text::point)[0] <> page
    INTO number, marks_before, is_epoch_over;

    IF is_epoch_over THEN
        PERFORM rules.begin_epoch(number, now);
    END IF;
END $$;

CREATE FUNCTION rules.begin_epoch(number bigint, now bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE sluicegate.store SET epoch = number, page = (ctid::text::point)[0];
    UPDATE sluicegate.nodes SET epoch = number;
    UPDATE sluicegate.lanes SET epoch = number;
    -- Groups may be too many to move at once, so a lookup reads from the oldest epoch that has any.
    UPDATE sluicegate.group_lane_rows SET epoch = number WHERE ctid = ANY (array(
        SELECT ctid FROM sluicegate.group_lane_rows WHERE epoch + 0 >= sluicegate.mark('groups')
        ORDER BY epoch + 0 LIMIT {MOVED_PER_EPOCH}
    ));

    PERFORM set_config('sluicegate.marks', jsonb_build_object(
        'epoch', number,
        'groups', coalesce((
            SELECT min(epoch + 0) FROM sluicegate.group_lane_rows
            WHERE epoch + 0 >= sluicegate.mark('groups')
        ), number)
    )::text, true);
END $$;
