env: robots.py:Sled
params:
  mass: 1.5
seed: 0
maximal: true
sharp: false
dt: 0.05
horizon: 11.0
reserve: 0.0
network:
  hidden:
  - 16
  - 16
  beta: 10.0
  frequency: 1.0
search:
  method: beam
  labels: 500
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
  steps: 200
  batch: 512
  optimizer: soap
  learning_rate: 0.003
  drop_at: null
  loss: robust
  focus: 0.03
  sign_weight: 0.25
  caution: 1.0
  weight_decay: 0.05
  pde_weight: 0.1
  pde_states: 50000
  pde_grid: false
  pde_batch: 256
refine:
  rounds: 2
  rollouts: 200
  steps: 30
  batch: 1024
  step: 0.05
  pull: 0.0
  revisits: 0.1
  false_safe_cost: 15.0
validation:
  horizon: 11.0
  step: 0.05
  samples: 200
  episodes: 100
  floor: true
plot:
  axes: null
  at: {}
