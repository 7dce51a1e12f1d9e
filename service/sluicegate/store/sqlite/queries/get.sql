WITH wanted AS (SELECT seq FROM tasks WHERE id IN (SELECT value FROM json_each(:ids)))
