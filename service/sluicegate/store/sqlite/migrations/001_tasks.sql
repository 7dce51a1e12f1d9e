-- Times are microseconds since 1970. note, input, result, error, traceback and progress are JSON.

CREATE TABLE tasks (
    seq         INTEGER PRIMARY KEY AUTOINCREMENT,  -- never reused, so claims never are
    id          TEXT NOT NULL UNIQUE,
    kind        TEXT NOT NULL,
    state       TEXT NOT NULL DEFAULT 'Queued',
    hold        INTEGER NOT NULL,                   -- 0 nothing, 1 its time, 2 its key
    priority    INTEGER NOT NULL,
    key         TEXT,
    node        TEXT,
    token       INTEGER NOT NULL DEFAULT 0,         -- counts claims
    attempt     INTEGER NOT NULL DEFAULT 0,
    failures    INTEGER NOT NULL DEFAULT 0,
    crashes     INTEGER NOT NULL DEFAULT 0,
    cleanup     TEXT NOT NULL DEFAULT 'not_started',
    accepted_at INTEGER NOT NULL,
    run_at      INTEGER NOT NULL,
    started_at  INTEGER,
    ended_at    INTEGER,
    error       TEXT,
    note        TEXT,
    input       TEXT NOT NULL,
    result      TEXT
);

-- Held tasks are not in tasks_ready, so a claim never walks past them.
CREATE INDEX tasks_ready ON tasks (kind, priority DESC, seq) WHERE state = 'Queued' AND hold = 0;
CREATE INDEX tasks_delayed ON tasks (run_at) WHERE state = 'Queued' AND hold = 1;
CREATE INDEX tasks_keyed ON tasks (key, hold, seq) WHERE key IS NOT NULL AND ended_at IS NULL;
CREATE INDEX tasks_ended ON tasks (ended_at) WHERE ended_at IS NOT NULL;
CREATE INDEX tasks_by_state ON tasks (state, kind, seq);

-- Apart from tasks, so that a report does not rewrite a large input.
CREATE TABLE reports (
    seq      INTEGER PRIMARY KEY,
    token    INTEGER NOT NULL,
    progress TEXT NOT NULL
);

-- Attempts that did not succeed. A running or successful one is read from its task.
CREATE TABLE attempts (
    seq        INTEGER NOT NULL,
    number     INTEGER NOT NULL,
    started_at INTEGER NOT NULL,
    ended_at   INTEGER NOT NULL,
    outcome    TEXT NOT NULL,
    cleanup    TEXT,
    error      TEXT,
    traceback  TEXT,
    PRIMARY KEY (seq, number)
);

CREATE TABLE counts (
    state TEXT NOT NULL,
    kind  TEXT NOT NULL,
    tasks INTEGER NOT NULL,
    PRIMARY KEY (state, kind)
) WITHOUT ROWID;

CREATE TABLE nodes (
    id          TEXT PRIMARY KEY,
    name        TEXT NOT NULL,
    concurrency INTEGER NOT NULL,
    timeout     INTEGER NOT NULL,
    started_at  INTEGER NOT NULL,
    seen_at     INTEGER NOT NULL,
    expires_at  INTEGER NOT NULL
) WITHOUT ROWID;

CREATE TABLE offers (
    kind        TEXT NOT NULL,
    node        TEXT NOT NULL,
    process     INTEGER NOT NULL,
    rerun       INTEGER NOT NULL,
    max_running INTEGER,
    max_starts  INTEGER,
    period      INTEGER,
    PRIMARY KEY (kind, node)
) WITHOUT ROWID;

-- Starts that still count against a rate. They are numbered, so counting them is two lookups.
CREATE TABLE starts (
    kind     TEXT NOT NULL,
    first    INTEGER NOT NULL,
    last     INTEGER NOT NULL,
    frees_at INTEGER NOT NULL,
    PRIMARY KEY (kind, first)
) WITHOUT ROWID;
CREATE INDEX starts_by_expiry ON starts (frees_at);

CREATE TRIGGER count_new AFTER INSERT ON tasks BEGIN
    INSERT INTO counts VALUES (new.state, new.kind, 1) ON CONFLICT DO UPDATE SET tasks = tasks + 1;
END;

CREATE TRIGGER count_moved AFTER UPDATE OF state ON tasks BEGIN
    UPDATE counts SET tasks = tasks - 1 WHERE state = old.state AND kind = old.kind;
    INSERT INTO counts VALUES (new.state, new.kind, 1) ON CONFLICT DO UPDATE SET tasks = tasks + 1;
END;

CREATE TRIGGER forget_pruned AFTER DELETE ON tasks BEGIN
    UPDATE counts SET tasks = tasks - 1 WHERE state = old.state AND kind = old.kind;
    DELETE FROM attempts WHERE seq = old.seq;
    DELETE FROM reports WHERE seq = old.seq;
END;

CREATE TRIGGER keep_last_attempts AFTER INSERT ON attempts BEGIN
    DELETE FROM attempts WHERE seq = new.seq AND number <= new.number - 20;
END;

-- A keyed task enters held. Whenever no unfinished task has the key, the oldest one gets it.
CREATE TRIGGER pass_key_to_new AFTER INSERT ON tasks WHEN new.key IS NOT NULL BEGIN
    UPDATE tasks SET hold = 1 WHERE hold = 2 AND seq = (
        SELECT seq FROM tasks WHERE key = new.key AND ended_at IS NULL ORDER BY hold, seq LIMIT 1
    );
END;

CREATE TRIGGER pass_key_on AFTER UPDATE OF ended_at ON tasks WHEN new.key IS NOT NULL BEGIN
    UPDATE tasks SET hold = 1 WHERE hold = 2 AND seq = (
        SELECT seq FROM tasks WHERE key = new.key AND ended_at IS NULL ORDER BY hold, seq LIMIT 1
    );
END;

-- How many more tasks each offer's limit and rate allow now. NULL is no bound.
CREATE VIEW allowances AS
SELECT kind, node, process, period,
    max_running - (
        SELECT coalesce(sum(tasks), 0) FROM counts
        WHERE state IN ('Running', 'Cancelling') AND kind = offers.kind
    ) AS limit_room,
    max_starts - coalesce(
        (SELECT last FROM starts WHERE kind = offers.kind ORDER BY first DESC LIMIT 1)
        - (SELECT min(first) FROM starts WHERE kind = offers.kind) + 1,
        0
    ) AS rate_room
FROM offers;

-- Where nodes differ, max(reason) is the most hopeful: worker, then rate, then limit.
CREATE VIEW kind_waits AS
SELECT kind,
    CASE WHEN limit_room <= 0 THEN 'limit' WHEN rate_room <= 0 THEN 'rate' ELSE 'worker' END
        AS reason
FROM allowances;

CREATE VIEW snapshots AS
SELECT tasks.*,
    (SELECT progress FROM reports WHERE seq = tasks.seq AND token = tasks.token) AS progress,
    CASE WHEN state = 'Queued' THEN (SELECT max(reason) FROM kind_waits WHERE kind = tasks.kind) END
        AS kind_waits_for
FROM tasks;

CREATE VIEW attempt_history AS
SELECT id, number, attempts.started_at, attempts.ended_at, outcome, attempts.cleanup,
    attempts.error, traceback
FROM tasks LEFT JOIN attempts USING (seq)
UNION ALL
SELECT id, attempt, started_at, ended_at, iif(node IS NULL, 'succeeded', NULL),
    iif(node IS NULL, cleanup, NULL), NULL, NULL
FROM tasks WHERE node IS NOT NULL OR state = 'Succeeded';
