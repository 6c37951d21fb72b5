# Submits an issue to a lane, and waits until its pull request is open. Copy it to .github/workflows/.
# The token is from `gantry tokens create actions --role submit --repo OWNER/REPO`.
name: Gantry

on:
  workflow_dispatch:
    inputs:
      issue: { description: The issue's number, required: true, type: number }
      lane: { description: The lane, default: fix, type: string }

permissions: {}

jobs:
  submit:
    # A runner that has `gantry` on its PATH and can reach a coordinator.
    runs-on: self-hosted
    timeout-minutes: 70
    steps:
      - name: Submit and wait
        # Inputs go through the environment, so that none is read as shell.
        env:
          GANTRY_URL: ${{ vars.GANTRY_URL }}
          GANTRY_TOKEN: ${{ secrets.GANTRY_TOKEN }}
          AUTHORITY: ${{ vars.GANTRY_CA_PEM }}
          ISSUE: ${{ inputs.issue }}
          LANE: ${{ inputs.lane }}
        run: |
          if [ -n "$AUTHORITY" ]; then
            export GANTRY_CA="$RUNNER_TEMP/gantry-ca.pem"
            printf '%s\n' "$AUTHORITY" > "$GANTRY_CA"
          fi
          gantry run "$GITHUB_REPOSITORY#$ISSUE" --lane "$LANE" --idempotency-key "$GITHUB_RUN_ID" --timeout 1h
