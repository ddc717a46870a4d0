-- Whether the longer answers of a group earn more.
SELECT
    count(length_correlation) AS groups,
    avg(length_correlation) AS correlation,
    1.959964 * stddev_samp(length_correlation) / sqrt(groups) AS margin
FROM report_groups;
