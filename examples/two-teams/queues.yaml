# Two teams share a budget. One borrows all of it, and the other's gang gets its half back:
#
#   muster job run -dev examples/two-teams/*
#
# The budget is a max here, so that the example goes the same way on any machine. On a real cluster
# it is whatever the nodes have.

partitions:
  - name: default
    queues:
      - name: lab
        resources:
          max: {memory: 128Mi}
        properties:
          preemption.delay: 2s
        queues:
          - name: analytics
            resources:
              guaranteed: {memory: 64Mi}
          - name: vision
            resources:
              guaranteed: {memory: 64Mi}
