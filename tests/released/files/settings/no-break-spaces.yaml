backend: shm
device: cpu
devices: 2,3
timeout: 1:30:00
check: yes
mpi:
  cuda_aware: off
horovod: {controller: gloo, cycle_time_ms: 2 ms}
bagua:
  algorithm: decentralized
  communication_interval: 4
