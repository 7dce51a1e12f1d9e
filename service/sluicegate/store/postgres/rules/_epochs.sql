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
WHERE blockers & {STAGED} <> 0 AND seq >= (SELECT sluicegate.mark('staged'));

CREATE VIEW rules.to_review AS SELECT * FROM sluicegate.live
WHERE blockers & {REVIEW} <> 0 AND seq >= (SELECT sluicegate.mark('to_review'));

CREATE VIEW rules.delayed AS SELECT * FROM sluicegate.live
WHERE blockers & {TIME} <> 0 AND run_at >= (SELECT sluicegate.mark('delayed'));

CREATE VIEW rules.expiring AS SELECT * FROM sluicegate.live
WHERE {MAY_EXPIRE} AND expires_at >= (SELECT sluicegate.mark('expiring'));

CREATE VIEW rules.claimed AS SELECT * FROM sluicegate.live
WHERE node IS NOT NULL AND claimed_at + 0 >= (SELECT sluicegate.mark('claimed'));

CREATE VIEW rules.cancelling AS SELECT * FROM sluicegate.live
WHERE state = 'Cancelling' AND claimed_at >= (SELECT sluicegate.mark('claimed'));

CREATE VIEW rules.starts_by_expiry AS SELECT * FROM sluicegate.starts
WHERE frees_at >= (SELECT sluicegate.mark('starts'));

CREATE VIEW rules.cancels_in_order AS SELECT *, ctid FROM sluicegate.cancels
WHERE asked_at >= (SELECT sluicegate.mark('cancels'));

CREATE VIEW rules.aliases_by_time AS SELECT *, ctid FROM sluicegate.aliases
WHERE sent_at >= (SELECT sluicegate.mark('aliases'));

CREATE VIEW rules.announcements_by_node AS SELECT * FROM sluicegate.announcements
WHERE number + 0 >= (SELECT sluicegate.mark('announcements'));

CREATE VIEW rules.pruned AS SELECT * FROM sluicegate.journals
WHERE pruned_id IS NOT NULL AND seq >= (SELECT sluicegate.mark('pruned'));

-- Where a scan for a key's tasks starts: none that is unfinished has a lower sequence number.
CREATE FUNCTION rules.key_mark(its_key text) RETURNS TABLE (first_seq bigint)
LANGUAGE sql STABLE AS $$
    SELECT least((SELECT sluicegate.mark('keyed')), (
        SELECT first_seq FROM sluicegate.key_marks
        WHERE key = its_key AND epoch >= (SELECT sluicegate.mark('keys')) LIMIT 1
    ))
$$;

-- The task that holds a key, and the oldest that waits for it. Either may be NULL.
CREATE FUNCTION rules.key_queue(its_key text) RETURNS TABLE (holder bigint, waiter bigint)
LANGUAGE sql STABLE AS $$
    SELECT (
        SELECT seq FROM sluicegate.live
        WHERE key = its_key AND blockers & {KEY} = 0 AND seq + 0 >= first_seq
        ORDER BY seq + 0 DESC LIMIT 1
    ), (
        SELECT seq FROM sluicegate.live
        WHERE key = its_key AND blockers & {KEY} = {KEY} AND seq + 0 >= first_seq
        ORDER BY seq + 0 LIMIT 1
    ) FROM rules.key_mark(its_key)
$$;

-- Counts a commit, loads the marks into a setting, and begins an epoch if one is due.
-- `marks_before` is the stored marks, so that the commit can tell whether it has changed them.
CREATE FUNCTION rules.count_commit(now bigint, OUT number bigint, OUT marks_before text)
LANGUAGE plpgsql AS $$
DECLARE
    is_epoch_over boolean;
BEGIN
    UPDATE sluicegate.store_rows SET commits = commits + 1
    WHERE epoch = (SELECT max(epoch) FROM sluicegate.store_rows)
    RETURNING commits, set_config('sluicegate.marks', marks::text, true),
        (ctid::text::point)[0] <> page AND now >= coalesce((marks -> 'lasts_until')::bigint, now)
            -- The clock has gone back, so what it times could now come before a mark.
            OR now < (marks -> 'time')::bigint
    INTO number, marks_before, is_epoch_over;

    IF is_epoch_over THEN
        PERFORM rules.begin_epoch(number, now);
    END IF;
END $$;

-- Gives the busy rows a new key, and raises each mark to its index's first live entry. A mark must
-- not pass an entry that is yet to come. So it stops at `now` or at `settled`, except in the
-- indexes where `lower_mark` is called for each new entry.
CREATE FUNCTION rules.begin_epoch(new_epoch bigint, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    next_seq bigint := greatest(sluicegate.mark('pending'), (
        SELECT max(seq) + 1 FROM sluicegate.tasks WHERE seq >= sluicegate.mark('pending')
    ));
    seqs record := rules.settle_seqs(next_seq);
    settled bigint := seqs.settled;
    keyed bigint := rules.mark_keys(new_epoch, settled);
    never bigint := 9e18;
    marks jsonb;
BEGIN
    UPDATE sluicegate.store SET epoch = new_epoch, page = (ctid::text::point)[0];
    UPDATE sluicegate.nodes SET epoch = new_epoch;
    UPDATE sluicegate.quotas SET epoch = new_epoch;
    UPDATE sluicegate.quota_lines SET epoch = new_epoch;
    UPDATE sluicegate.quota_slots SET epoch = new_epoch;
    UPDATE sluicegate.lanes SET epoch = new_epoch, first_ended = least(now, (
        SELECT min(ended_at) FROM sluicegate.endings
        WHERE is_child IS FALSE AND NOT is_kept AND kind = lanes.kind AND ended_at >= first_ended
    )), first_start = coalesce(
        (SELECT min(first) FROM sluicegate.starts WHERE kind = lanes.kind AND first >= first_start),
        now
    );
    -- Groups may be too many to move at once, so a lookup reads from the oldest epoch that has any.
    UPDATE sluicegate.group_lane_rows SET epoch = new_epoch WHERE ctid = ANY (array(
        SELECT ctid FROM sluicegate.group_lane_rows WHERE epoch + 0 >= sluicegate.mark('groups')
        ORDER BY epoch + 0 LIMIT {MOVED_PER_EPOCH}
    ));
    -- One task that runs for hours would hold the mark back for all the others.
    UPDATE sluicegate.live SET claimed_at = now WHERE seq = ANY (array(
        SELECT seq FROM rules.claimed WHERE claimed_at + 0 < now - {LONG_CLAIM}
            AND pg_try_advisory_xact_lock(rules.step_lock(seq))  -- See `begin_step`.
        ORDER BY claimed_at + 0 LIMIT {MOVED_PER_EPOCH} FOR NO KEY UPDATE SKIP LOCKED
    ));

    marks := jsonb_build_object(
        'epoch', new_epoch, 'time', now, 'settled', settled, 'pending', seqs.pending,
        'groups', least(new_epoch, (
            SELECT min(epoch + 0) FROM sluicegate.group_lane_rows
            WHERE epoch + 0 >= sluicegate.mark('groups')
        )),
        'staged', least(settled, (SELECT min(seq) FROM rules.staged)),
        'keyed', keyed,
        'keys', least(new_epoch, (
            SELECT min(epoch + 0) FROM sluicegate.key_marks WHERE epoch + 0 >= sluicegate.mark('keys')
        )),
        'to_review', least(never, (SELECT min(seq) FROM rules.to_review)),
        'pruned', least(never, (SELECT min(seq) FROM rules.pruned)),
        'delayed', least(never, (SELECT min(run_at) FROM rules.delayed)),
        'expiring', least(never, (SELECT min(expires_at) FROM rules.expiring)),
        'claimed', least(now, (SELECT min(claimed_at + 0) FROM rules.claimed)),
        'starts', least(now, (SELECT min(frees_at) FROM rules.starts_by_expiry)),
        'cancels', least(now, (SELECT min(asked_at) FROM rules.cancels_in_order)),
        'aliases', least(now, (SELECT min(sent_at) FROM rules.aliases_by_time)),
        'announcements', least(never, (
            SELECT min(number) FROM sluicegate.announcements
            WHERE number >= sluicegate.mark('announcements')
        )),
        'lasts_until', now + least({EPOCH_FACTOR} * (rules.clock() - now), {MINUTE})
    );
    marks := set_config('sluicegate.marks', marks::text, true);
END $$;

-- Returns the next value of the mark 'keyed', which all keys share. A key with an unfinished task
-- before that value gets its own row in `key_marks`. The oldest of those rows are brought up to
-- date, or dropped.
CREATE FUNCTION rules.mark_keys(new_epoch bigint, settled bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    since bigint := sluicegate.mark('keyed');
    until bigint := least(settled, since + {PASSED_PER_EPOCH});
    oldest bigint := sluicegate.mark('keys');
    keys text[];
BEGIN
    SELECT array_agg(key), CASE count(*) WHEN {MOVED_PER_EPOCH} THEN max(seq) + 1 ELSE until END
    INTO keys, until FROM (
        SELECT key, seq FROM sluicegate.live
        WHERE seq >= since AND seq < until AND (key IS NULL) IS FALSE
        ORDER BY seq LIMIT {MOVED_PER_EPOCH}
    ) AS passed;
    keys := keys || array(
        SELECT key FROM sluicegate.key_marks WHERE epoch + 0 >= oldest
        ORDER BY epoch + 0 LIMIT {MOVED_PER_EPOCH}
    );

    WITH dropped AS (DELETE FROM sluicegate.key_marks WHERE key = ANY (keys) AND epoch >= oldest)
    INSERT INTO sluicegate.key_marks (key, epoch, first_seq)
    SELECT * FROM (
        SELECT its_key, new_epoch, least(holder, waiter) AS first_seq
        FROM (SELECT DISTINCT unnest(keys) AS its_key) AS named, rules.key_queue(its_key) OFFSET 0
    ) AS marked WHERE first_seq IS NOT NULL;
    RETURN until;
END $$;

-- A caller's open transaction may have staged a task that nobody can see yet, and no mark may pass
-- that task. This finds `settled`, a sequence number below which there is no such task. A
-- transaction locks `tasks` before it draws a sequence number, so `pending` is settled once all
-- that now hold that lock have ended. A prepared transaction has lost its name, and could be any of
-- them.
CREATE FUNCTION rules.settle_seqs(next_seq bigint, OUT settled bigint, OUT pending bigint)
LANGUAGE plpgsql AS $$
DECLARE
    holders text[] := array(
        SELECT CASE WHEN pid IS NULL THEN 'prepared' ELSE virtualtransaction END FROM pg_locks
        WHERE relation = 'sluicegate.tasks'::regclass AND mode = 'RowExclusiveLock'
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
            AND pid IS DISTINCT FROM pg_backend_pid()
    );
BEGIN
    settled := sluicegate.mark('settled');
    pending := sluicegate.mark('pending');
    UPDATE sluicegate.store SET stagers = holders WHERE NOT holders && (stagers || '{prepared}');
    IF FOUND THEN
        settled := CASE holders WHEN '{}' THEN next_seq ELSE pending END;
        pending := next_seq;
    END IF;
END $$;
