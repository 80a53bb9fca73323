// Opens a session, sends a file, and shows what the sidecar would draft from it.
//
//   npm ci && npm run generate && npm start
import { randomBytes } from "node:crypto";
import { connect } from "node:net";
import { userInfo } from "node:os";

import { createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";

import { EngineService } from "./gen/agspec_proto/v1/engine_pb.js";
import { SessionService } from "./gen/agspec_proto/v1/sessions_pb.js";

function transport(socket: string) {
  return createGrpcTransport({ baseUrl: "http://localhost", nodeOptions: { createConnection: () => connect(socket) } });
}

const socket = process.env.AGSPEC_SOCKET ?? `/tmp/agspec-${userInfo().uid}/sidecar.sock`;
const sessions = createClient(SessionService, transport(socket));
const secret = randomBytes(16).toString("hex");
const { sessionId } = await sessions.openSession({ secret });

async function* events() {
  const text = "export function area(radius: number) {\n  return Math.PI * radius ** 2;\n}\n";
  yield { secret, event: { case: "fileOpened" as const, value: { path: "area.ts", text } } };
}
for await (const { refusal } of sessions.streamEvents(events())) {
  if (refusal) console.warn(refusal);
}

// An agent stops here. It adds `vllm_xargs: { agspec_secret: secret }` to the body of each model
// request, and the header `X-Session-ID: sessionId`. Only this example asks for a draft itself.
await sessions.waitIndexed({ secret }, { timeoutMs: 30_000 });
const engine = createClient(EngineService, transport(socket.replace(/(\.[^./]*)?$/, ".engine$1")));
const draft = await engine.draftText({ secret, context: "export function area(radius: number) {\n  return" });
console.log(JSON.stringify({ sessionId, draft: draft.text }));

await sessions.closeSession({ secret });
