-- Counts of the answers for training, and of those to held-out tasks.
SELECT
    held_out,
    count(*) AS answers,
    count(*) FILTER (status = 'ok') AS scored,
    count(*) FILTER (status = 'ok' AND finish_reason = 'length') AS cut_off,
    count(*) FILTER (finish_reason = 'length' AND correct) AS cut_off_and_correct,
    count(*) FILTER (finish_reason <> 'length' AND correct) AS finished_and_correct,
    count(format_error) FILTER (status = 'ok' AND finish_reason = 'length') AS cut_off_and_unread,
    count(*) FILTER (status = 'ok' AND finish_reason IS NOT NULL) AS with_finish_reason,
    -- An episode that a limit stopped had no chance to answer in any format.
    count(*) FILTER (
        status = 'ok' AND format_error <> 'cut_off' AND coalesce(stop_reason, 'done') = 'done'
    ) AS unreadable,
    count(*) FILTER (turns > 1 OR tools IS NOT NULL OR stop_reason = 'max_turns') AS episodes,
    count(*) FILTER (score_kind <> 'binary') AS judged,
    count(*) FILTER (score_kind = 'none') AS unscored,
    max(group_size) AS group_size
FROM (
    SELECT false AS held_out, status, finish_reason, format_error, score_kind, group_size, turns,
           tools, stop_reason, correct
    FROM report_answers
    UNION ALL
    SELECT true, status, finish_reason, format_error, score_kind, group_size, turns, tools,
           stop_reason, correct
    FROM evals
)
GROUP BY held_out;
