-- Counts of the answers for training, and of those to held-out tasks.
SELECT
    held_out,
    count(*) AS answers,
    count(*) FILTER (status = 'ok') AS scored,
    count(*) FILTER (status = 'ok' AND finish_reason = 'length') AS cut_off,
    count(*) FILTER (status = 'ok' AND finish_reason IS NOT NULL) AS with_finish_reason,
    count(*) FILTER (status = 'ok' AND format_error <> 'cut_off') AS unreadable,
    count(*) FILTER (score_kind <> 'binary') AS judged,
    max(group_size) AS group_size
FROM (
    SELECT false AS held_out, status, finish_reason, format_error, score_kind, group_size
    FROM report_answers
    UNION ALL
    SELECT true, status, finish_reason, format_error, score_kind, group_size
    FROM evals
)
GROUP BY held_out;
