#!/usr/bin/env bash
# Opens a session, sends a file, and shows what the sidecar would draft from it. Needs only reflection.
set -euo pipefail
socket=${AGSPEC_SOCKET:-/tmp/agspec-$(id -u)/sidecar.sock}
secret=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')

call() { grpcurl -plaintext -d @ "unix://$1" "agspec.v1.$2" <<<"{\"secret\": \"$secret\"${3:+, $3}}"; }

call "$socket" SessionService/OpenSession
call "$socket" SessionService/StreamEvents \
  '"file_opened": {"path": "area.py", "text": "def area(radius):\n    return math.pi * radius**2\n"}'
call "$socket" SessionService/WaitIndexed
call "${socket%.sock}.engine.sock" EngineService/DraftText '"context": "def area(radius):\n    return"'
call "$socket" SessionService/CloseSession
