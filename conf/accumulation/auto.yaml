# Starts unsplit, and doubles the micro-batches whenever memory runs out.
steps: null
auto: true
