"""`capacity.overflow=lend`: a rank's overflow goes to ranks with room, which borrow the experts for one microbatch.

Each rank has a spare slot for each of its E experts, and a dispatcher sees 2E experts a rank. So lending only renames
some routes, as admission's `LoanPlan` says, moves matrices into the slots and their gradients back (`slots`), and
tells autograd (`loan`).
"""
