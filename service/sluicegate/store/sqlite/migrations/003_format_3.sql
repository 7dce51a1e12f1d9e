UPDATE store SET oldest_code = 3;

-- What all nodes have ever counted, for /metrics.
CREATE TABLE totals (
    metric TEXT NOT NULL,
    kind   TEXT NOT NULL,
    label  TEXT NOT NULL,
    bucket TEXT NOT NULL,
    events INTEGER NOT NULL,
    micros INTEGER NOT NULL,
    PRIMARY KEY (metric, kind, label, bucket)
) WITHOUT ROWID;

-- Each node's last addition to the totals. A row outlives its node's lease, as a resend may.
CREATE TABLE tallies (
    node    TEXT PRIMARY KEY,
    number  INTEGER NOT NULL,
    sent_at INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX tallies_by_time ON tallies (sent_at);
