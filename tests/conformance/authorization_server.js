// oidc-provider on a free loopback port. It prints its issuer, and ends when its standard input closes.
// Routes under /test let a test watch it and make it fail: see tests/support/authorization_server.py.
import { createPublicKey, generateKeyPairSync, randomUUID, verify } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import Provider, { errors } from "oidc-provider";

const EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange";
const GATEWAY = "urn:callgate"; // Tokens for this resource are JWTs. Others are opaque, so that they can be revoked.
const HOUR = 3600;

const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
const issuer = `http://127.0.0.1:${server.address().port}`;
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
const lifetime = (ctx, token, client) => client.token_seconds ?? HOUR;

const provider = new Provider(issuer, {
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  cookies: { keys: [randomUUID()] },
  scopes: ["openid", "offline_access", "read", "write"],
  extraClientMetadata: { properties: ["token_seconds", "token_claims"] },
  extraTokenClaims: (ctx) => ctx.oidc.client.token_claims,
  findAccount: (ctx, sub) => ({ accountId: sub, claims: () => ({ sub }) }),
  pkce: { required: () => true },
  issueRefreshToken: (ctx, client) => client.grantTypeAllowed("refresh_token"),
  rotateRefreshToken: true,
  expiresWithSession: () => false,
  ttl: { AccessToken: lifetime, ClientCredentials: lifetime },
  fetch: () => Promise.reject(new Error("this server fetches nothing")),
  features: {
    clientCredentials: { enabled: true },
    introspection: { enabled: true, allowedPolicy: () => true },
    registration: { enabled: true },
    revocation: { enabled: true },
    resourceIndicators: {
      useGrantedResource: () => true,
      getResourceServerInfo: (ctx, resource) => resourceServer(resource),
    },
  },
});

function resourceServer(resource) {
  const kind = resource === GATEWAY ? { audience: "callgate", accessTokenFormat: "jwt" } : { audience: resource };
  return { scope: "read write", ...kind };
}

function subjectOf(token = "") {
  const [header, payload, signature = ""] = token.split(".");
  const signed = Buffer.from(`${header}.${payload}`);
  if (!verify("sha256", signed, createPublicKey(privateKey), Buffer.from(signature, "base64url"))) {
    throw new errors.InvalidRequest("subject_token is not a token of this server");
  }
  return JSON.parse(Buffer.from(payload, "base64url")).sub;
}

async function exchange(ctx) {
  const { client, params } = ctx.oidc;
  if (!/^urn:ietf:params:oauth:token-type:(jwt|access_token)$/.test(params.subject_token_type)) {
    throw new errors.InvalidRequest("subject_token_type is not supported");
  }
  const accountId = subjectOf(params.subject_token);
  const token = new provider.AccessToken({ accountId, client, scope: params.scope, gty: EXCHANGE });
  const target = params.resource ?? params.audience;
  if (target) token.resourceServer = new provider.ResourceServer(target, resourceServer(target));
  ctx.body = {
    access_token: await token.save(),
    issued_token_type: "urn:ietf:params:oauth:token-type:access_token",
    token_type: "Bearer",
    expires_in: token.expiration,
  };
}
const exchangeFields = ["subject_token", "subject_token_type", "requested_token_type", "resource", "audience", "scope"];
provider.registerGrantType(EXCHANGE, exchange, exchangeFields);

let requests = [];
let outage = 0;
const controls = {
  "/test/requests": () => requests,
  "/test/reset": () => ([requests, outage] = [[], 0]),
  "/test/outage": ({ status }) => (outage = Number(status)),
  "/test/expire": async ({ token }) => {
    await ((await provider.AccessToken.find(token)) ?? (await provider.ClientCredentials.find(token))).destroy();
  },
};

provider.use(async (ctx, next) => {
  if (ctx.path in controls) {
    ctx.body = { value: await controls[ctx.path](ctx.query) };
  } else if (outage && ctx.path !== "/token/introspection") {
    ctx.status = outage;
  } else {
    await next();
    if (["token", "revocation"].includes(ctx.oidc?.route)) {
      const client_id = ctx.oidc.client?.clientId;
      requests.push({ ...ctx.oidc.body, route: ctx.oidc.route, client_id, status: ctx.status, answer: ctx.body });
    }
    // Its pages would load a font from another host.
    if (typeof ctx.body === "string") ctx.body = ctx.body.replaceAll(/@import url\(.*?\);/g, "");
  }
});
provider.on("server_error", (ctx, error) => console.error(error));

server.on("request", provider.callback());
process.stdin.on("end", () => process.exit()).resume();
console.log(`issuer ${issuer}`);
