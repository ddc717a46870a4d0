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
  draw: [rollmill, trl]
  arms:
    defaults: {}
    rollmill:
      set: {rounds: 3, train.learning_rate: 4.0e-4}
      evaluate: [1, 2]
    trl:
      set: {rounds: 3}
      evaluate: [1, 2]
      trl:
        learning_rate: 4.0e-4
        lr_scheduler_type: constant
        adam_beta2: 0.99
        loss_type: dapo
        batch_size: 64
        per_device_train_batch_size: 8
    distilled:
      teacher: rollmill
      set:
        rounds: 3
        groups: 25
        sampling.group_size: 1
        train: {learning_rate: 4.0e-4, batch_size: 13, epochs: 2, loss: cispo}

running-sum:
  recipe: running-sum
  arms:
    rollmill: {}

guess-number:
  recipe: guess-number
  small: true
  arms:
    rollmill: {}
