env: robots.py:Sled
params:
  mass: 1.5
seed: 0
maximal: false
sharp: false
dt: 0.05
horizon: 11.0
reserve: 0.05
network:
  hidden:
  - 16
  - 16
  beta: 10.0
  frequency: 1.0
search:
  method: beam
  labels: 10000
  width: 8
  steps: 40
  step: 0.28
  lookahead: 0.73
  temperature: 0.05
  passes: 2
  iterations: 5
  sigma: 0.35
  grid: false
train:
  steps: 500
  batch: 512
  optimizer: soap
  learning_rate: 0.003
  drop_at: null
  loss: robust
  focus: 0.5
  sign_weight: 0.25
  caution: 1.0
  weight_decay: 0.05
  pde_weight: 0.1
  pde_states: 50000
  pde_grid: false
  pde_batch: 256
refine:
  rounds: 15
  rollouts: 2000
  steps: 200
  batch: 1024
  step: 0.013
  pull: 0.12
  revisits: 0.1
  false_safe_cost: 10.0
validation:
  horizon: 11.0
  step: 0.013
  samples: 10000
  episodes: 100
  floor: true
plot:
  axes: null
  at: {}
