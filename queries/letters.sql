-- Letter counting: which letters were asked for, and in how long texts, by level.
WITH asked AS (
    SELECT
        level,
        group_id,
        length(metadata ->> 'text') AS text_length,
        unnest(from_json(metadata -> 'letters', '["VARCHAR"]')) AS letter
    FROM (
        SELECT level, group_id, arg_min(metadata, sample_index) AS metadata
        FROM rollouts
        WHERE env = 'letter-counting' AND source <> 'demonstration' AND metadata <> '{}'
        GROUP BY ALL
    )
), tasks AS (
    SELECT level, count(*) AS tasks, avg(text_length) AS mean_length,
           min(text_length) AS shortest, max(text_length) AS longest
    FROM (SELECT DISTINCT level, group_id, text_length FROM asked)
    GROUP BY level
)
SELECT
    level,
    tasks,
    round(count(*) / tasks, 2) AS letters_per_task,
    count(DISTINCT letter) AS distinct_letters,
    round(entropy(letter), 3) AS entropy_bits,
    mode(letter) AS commonest,
    shortest,
    round(any_value(mean_length), 1) AS mean_length,
    longest
FROM asked JOIN tasks USING (level)
GROUP BY level, tasks, shortest, longest
ORDER BY level;
