-- How often the judge chose the answer that it was shown first.
SELECT count(*) AS votes, count(*) FILTER (verdict = '"A"') AS first
FROM judgements
WHERE role = 'judge' AND verdict IN ('"A"', '"B"');
