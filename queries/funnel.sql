-- Where the rollouts went: what each step of curation removed, what the filter dropped, what is left.
WITH outcomes AS (
    SELECT
        CASE WHEN removed THEN 'curation' ELSE 'filter' END AS stage,
        coalesce(drop_reason, 'unknown') AS step,
        count(*) AS dropped
    FROM rollouts
    WHERE removed OR NOT kept
    GROUP BY ALL
    UNION ALL
    -- A step that removed nothing is known only from here.
    SELECT DISTINCT 'curation', name, 0 FROM metrics WHERE stage = 'curate'
    UNION ALL
    SELECT 'input', 'stored', 0
), steps AS (
    SELECT
        stage,
        step,
        sum(dropped)::BIGINT AS dropped,
        list_position(['input', 'curation', 'filter'], stage) AS stage_place,
        coalesce(
            list_position(step_order, step),
            CASE WHEN stage = 'curation' THEN list_position(step_order, 'any other') END
        ) AS step_place
    FROM outcomes, (
        SELECT [
            'condition', 'pass_rate', 'eval_overlap', 'cut_off', 'too_short', 'too_long', 'looping',
            'no_answer', 'low_agreement', 'tied_vote', 'outvoted',
            'not_passed', 'not_best', 'not_shortest',
            'copied_group', 'duplicate', 'near_duplicate', 'any other', 'task_limit', 'balance',
            'error', 'demonstration', 'screened_out', 'too_easy', 'too_hard', 'no_signal',
            'too_stale'
        ] AS step_order
    )
    GROUP BY stage, step, step_order
), total AS (
    SELECT count(*) AS stored FROM rollouts
)
SELECT
    stage,
    step,
    dropped,
    (stored - sum(dropped) OVER (ORDER BY stage_place, step_place, step))::BIGINT AS remaining,
    round(remaining / nullif(stored, 0), 4) AS share_remaining
FROM steps, total
ORDER BY stage_place, step_place, step;
