# Deployments for a Prefect work pool: `prefect deploy --all`. See docs/clusters.md.
name: rollmill

# rollmill is installed where the worker runs, so there is no code to fetch.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

definitions:
  pooled: &pooled
    tags: [rollmill]
    work_pool:
      name: rollmill
      job_variables:
        # The folder where the worker was started. Without this, a process worker gives each flow
        # run a temporary folder, and deletes it.
        working_dir: .
        # No keys here: `prefect deploy` would store them as plain text, even from a Secret block.
        env:
          PREFECT_FLOWS_DEFAULT_RETRIES: "2"
          PREFECT_FLOWS_DEFAULT_RETRY_DELAY_SECONDS: "300"
  generate: &generate {<<: *pooled, entrypoint: rollmill.flows.prefect_flows.generate}
  run: &run {<<: *pooled, entrypoint: rollmill.flows.prefect_flows.run}
  evaluate: &evaluate {<<: *pooled, entrypoint: rollmill.flows.prefect_flows.evaluate}

deployments:
  - {<<: *run, name: quickstart, parameters: {recipe: quickstart}}

  - {<<: *generate, name: letter-counting, parameters: {recipe: letter-counting}}
  - {<<: *run, name: letter-counting, parameters: {recipe: letter-counting}}
  - {<<: *evaluate, name: letter-counting, parameters: {recipe: letter-counting}}

  - {<<: *generate, name: infinite-math, parameters: {recipe: infinite-math}}
  - {<<: *run, name: infinite-math, parameters: {recipe: infinite-math}}
  - {<<: *evaluate, name: infinite-math, parameters: {recipe: infinite-math}}

  - {<<: *generate, name: math, parameters: {recipe: math}}
  - {<<: *run, name: math, parameters: {recipe: math}}
  - {<<: *evaluate, name: math, parameters: {recipe: math}}

  - {<<: *generate, name: code, parameters: {recipe: code}}
  - {<<: *run, name: code, parameters: {recipe: code}}
  - {<<: *evaluate, name: code, parameters: {recipe: code}}

  - {<<: *generate, name: math-code, parameters: {recipe: math-code}}
  - {<<: *run, name: math-code, parameters: {recipe: math-code}}
  - {<<: *evaluate, name: math-code, parameters: {recipe: math-code}}

  - {<<: *generate, name: philosophy, parameters: {recipe: philosophy}}
  - {<<: *run, name: philosophy, parameters: {recipe: philosophy}}
  - {<<: *evaluate, name: philosophy, parameters: {recipe: philosophy}}

  - {<<: *generate, name: prompts, parameters: {recipe: prompts}}
  - {<<: *run, name: prompts, parameters: {recipe: prompts}}
  - {<<: *evaluate, name: prompts, parameters: {recipe: prompts}}

  - {<<: *generate, name: humor, parameters: {recipe: humor}}
  - {<<: *run, name: humor, parameters: {recipe: humor}}
  - {<<: *evaluate, name: humor, parameters: {recipe: humor}}

  - {<<: *generate, name: smallest-number, parameters: {recipe: smallest-number}}
  - {<<: *run, name: smallest-number, parameters: {recipe: smallest-number}}
  - {<<: *evaluate, name: smallest-number, parameters: {recipe: smallest-number}}

  - {<<: *generate, name: running-sum, parameters: {recipe: running-sum}}
  - {<<: *run, name: running-sum, parameters: {recipe: running-sum}}
  - {<<: *evaluate, name: running-sum, parameters: {recipe: running-sum}}

  - {<<: *generate, name: guess-number, parameters: {recipe: guess-number}}
  - {<<: *run, name: guess-number, parameters: {recipe: guess-number}}
  - {<<: *evaluate, name: guess-number, parameters: {recipe: guess-number}}

  - {<<: *generate, name: math-tools, parameters: {recipe: math-tools}}
  - {<<: *run, name: math-tools, parameters: {recipe: math-tools}}
  - {<<: *evaluate, name: math-tools, parameters: {recipe: math-tools}}

  - {<<: *generate, name: code-repair, parameters: {recipe: code-repair}}
  - {<<: *run, name: code-repair, parameters: {recipe: code-repair}}
  - {<<: *evaluate, name: code-repair, parameters: {recipe: code-repair}}

  - {<<: *generate, name: reasoning-gym, parameters: {recipe: reasoning-gym}}
  - {<<: *run, name: reasoning-gym, parameters: {recipe: reasoning-gym}}
  - {<<: *evaluate, name: reasoning-gym, parameters: {recipe: reasoning-gym}}

  - {<<: *generate, name: textarena, parameters: {recipe: textarena}}
  - {<<: *run, name: textarena, parameters: {recipe: textarena}}
  - {<<: *evaluate, name: textarena, parameters: {recipe: textarena}}

  - {<<: *generate, name: simulated-user, parameters: {recipe: simulated-user}}
  - {<<: *run, name: simulated-user, parameters: {recipe: simulated-user}}
  - {<<: *evaluate, name: simulated-user, parameters: {recipe: simulated-user}}

  - {<<: *pooled, name: pool, entrypoint: rollmill.flows.prefect_flows.chain}
  - {<<: *pooled, name: pool, entrypoint: rollmill.flows.prefect_flows.train}
  - {<<: *pooled, name: pool, entrypoint: rollmill.flows.dataset_flows.curate}
  - {<<: *pooled, name: pool, entrypoint: rollmill.flows.dataset_flows.export}
  - {<<: *pooled, name: pool, entrypoint: rollmill.flows.dataset_flows.import_file}
  - {<<: *pooled, name: pool, entrypoint: rollmill.flows.dataset_flows.publish}
  - {<<: *pooled, name: pool, entrypoint: rollmill.flows.dataset_flows.report}
