-- The first and last sequence numbers, and the one that divides the tasks accepted before a given
-- time from the rest. A binary search finds it.
WITH RECURSIVE ends (first, last) AS (
    SELECT coalesce((SELECT min(seq) FROM tasks), 1), coalesce((SELECT max(seq) FROM tasks), 0)
), halving (low, high) AS (
    SELECT first, last + 1 FROM ends WHERE :moment IS NOT NULL
    UNION ALL
    SELECT iif(accepted_at < :moment, seq + 1, low),
        iif(accepted_at < :moment, high, (low + high) / 2)
    FROM halving CROSS JOIN tasks
    WHERE low < high AND seq = (SELECT min(seq) FROM tasks WHERE seq >= (low + high) / 2)
)
SELECT first, last, (SELECT min(high) FROM halving) FROM ends
