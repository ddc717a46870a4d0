# The tasks of `python -m benchmarks.learning`, and the arms that are compared on each.
#
# A task has:
#   recipe, small, set   as in `rollmill run RECIPE --small --set KEY=VALUE`. They decide the
#                        held-out tasks, and all its arms start from them.
#   evaluate             evaluate after so many rounds, as well as at the start and the end.
#   against, draw        the arms that the tables compare the others with, and those in the picture.
#
# An arm has a `set` and an `evaluate` of its own, and is a `rollmill run` unless it has one of:
#   trl        TRL's GRPOTrainer, with these arguments of GRPOConfig. `batch_size` is the rollouts
#              of an update, by default a whole round's. From the recipe it takes `rounds`, `groups`,
#              `sampling`, and the adapter's rank, alpha and layers.
#   teacher    distillation from the last policy of this arm (ARM, or TASK/ARM) on the same seed.
#   train_on   `rollmill train` on all this arm's rollouts, with `start_from: start` or `last`.

smallest-number:
  recipe: smallest-number
  against: [rollmill, trl]
  draw: [rollmill, small-groups, trl]
  arms:
    rollmill:
      set: &tuned {rounds: 3, train.learning_rate: 4.0e-4}
      evaluate: [1, 2]
    # As many updates as rollmill's, each on a generation batch of its own.
    trl:
      set: {rounds: 6, groups: 8}
      evaluate: [2, 4]
      trl: &trl
        learning_rate: 4.0e-4
        lr_scheduler_type: constant
        adam_beta2: 0.99
        loss_type: dapo
        batch_size: 64
        per_device_train_batch_size: 8
    trl-two-updates:
      set: {rounds: 3}
      evaluate: [1, 2]
      trl: *trl
    # Half the rollouts, on as many tasks.
    small-groups:
      set:
        rounds: 6
        groups: 8
        sampling.group_size: 4
        train: {learning_rate: 4.0e-4, batch_size: 16}
    trl-small-groups:
      set: {rounds: 6, groups: 8, sampling.group_size: 4}
      trl: {<<: *trl, batch_size: 16}
    distilled:
      teacher: rollmill
      set:
        rounds: 3
        groups: 25
        sampling.group_size: 1
        train: {learning_rate: 3.0e-4, batch_size: 13, epochs: 4, loss: cispo}

    first-defaults:
      set: {rounds: 3, train.learning_rate: 1.0e-5, train.batch_size: 256}
    # Groups whose scores are all equal have no gradient, and are never trained on. What is left to
    # choose is whether a lone right or wrong answer counts, and whether dropped groups are replaced.
    filter-band:
      set: {<<: *tuned, filter.min_pass_rate: 0.2, filter.max_pass_rate: 0.8}
    screened:
      set: {<<: *tuned, screen.enabled: true, keep: 12, groups: 48}
    again-from-start:
      train_on: rollmill
    stale-decoupled:
      set: {<<: *tuned, rounds: 5, max_staleness: 4}
    stale-plain:
      set: {<<: *tuned, rounds: 5, max_staleness: 4, train.decoupled: false}

# Both arms are measured at the top level, of ten numbers.
smallest-of-ten:
  recipe: smallest-number
  set: {evaluation.levels: [8], evaluation.tasks: 100, rounds: 3, train.learning_rate: 4.0e-4}
  against: [top-level]
  arms:
    top-level:
      set: {curriculum.level: 8}
    ladder:
      set:
        curriculum: {level: null, start: 3, window: 16, min_groups: 8, up_above: 0.4}

running-sum:
  recipe: running-sum
  arms:
    rollmill: {}

guess-number:
  recipe: guess-number
  small: true
  arms:
    rollmill: {}
