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
  evaluate: [2, 4, 6]
  against: [rollmill, trl]
  draw: [rollmill, trl]
  arms:
    rollmill: {}
    trl:
      trl:
        learning_rate: 2.0e-4
        lr_scheduler_type: constant
        loss_type: dapo
        batch_size: 64
        num_iterations: 1
        per_device_train_batch_size: 8

    # Groups whose scores are all equal have no gradient, and are never trained on. What is left to
    # choose is whether a lone right or wrong answer counts, and whether dropped groups are replaced.
    filter-band:
      set: {filter.min_pass_rate: 0.2, filter.max_pass_rate: 0.8}
      evaluate: []
    filter-off:
      set: {filter.min_pass_rate: 0, filter.max_pass_rate: 1}
      evaluate: []
    refilled:
      set: {keep: 12, groups: 48}
      evaluate: []
    screened:
      set: {keep: 12, groups: 48, screen.enabled: true}
      evaluate: []

    two-epochs:
      set: {train.epochs: 2}
      evaluate: []
    again-from-start:
      train_on: rollmill
      start_from: start
    again-from-last:
      train_on: rollmill
      start_from: last

    stale-decoupled:
      set: {max_staleness: 4, rounds: 12, train.decoupled: true}
      evaluate: []
    stale-plain:
      set: {max_staleness: 4, rounds: 12, train.decoupled: false}
      evaluate: []

    distilled:
      teacher: rollmill
      set: {groups: 16, sampling.group_size: 2, train.batch_size: 16}

# Both arms are measured at the top level.
smallest-number-levels:
  recipe: smallest-number
  set: {evaluation.levels: [8]}
  against: [top-level]
  arms:
    top-level:
      set: {curriculum.level: 8}
    ladder:
      set:
        curriculum: {level: null, start: 1, window: 16, min_groups: 8, up_above: 0.5}

running-sum:
  recipe: running-sum
  arms:
    rollmill: {}

guess-number:
  recipe: guess-number
  small: true
  arms:
    rollmill: {}
