-- What judges and other auxiliary models were asked, what came of it, and what it cost in tokens.
SELECT
    role,
    kind,
    status,
    count(*) AS requests,
    sum(prompt_tokens)::BIGINT AS prompt_tokens,
    sum(completion_tokens)::BIGINT AS completion_tokens
FROM judgements
GROUP BY ALL
ORDER BY ALL;
