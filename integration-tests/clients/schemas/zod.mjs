// Records what Zod writes: `npm install zod && node zod.mjs > zod.json`.

import { z } from "zod";

const word = z.string().max(8);
const small = z.int().min(0).max(9);
const Tree = z.object({
  name: word,
  get children() {
    return z.array(Tree).max(1);
  },
});
const Point = z.object({ x: small, y: small }).meta({ id: "Point" });

const fields = {
  string: z.string(),
  length: z.string().length(4),
  regex: z.string().regex(/^[a-z]{2}-\d{3}$/),
  starts_and_ends: z.string().startsWith("a/").endsWith(".rs").max(12),
  includes: z.string().includes("x").max(6),
  lowercase: z.string().lowercase().max(6),
  password: z.string().regex(/^(?=.*[A-Z])(?=.*\d)(?!.*abc)[A-Za-z\d]{6,9}$/),
  email: z.email(),
  url: z.url(),
  hostname: z.hostname(),
  uuid: z.uuid(),
  uuidv4: z.uuidv4(),
  guid: z.guid(),
  ulid: z.ulid(),
  nanoid: z.nanoid(),
  cuid2: z.cuid2(),
  base64: z.base64(),
  hex: z.hex(),
  jwt: z.jwt(),
  e164: z.e164(),
  ipv4: z.ipv4(),
  ipv6: z.ipv6(),
  cidr: z.cidrv4(),
  date: z.iso.date(),
  time: z.iso.time(),
  datetime: z.iso.datetime(),
  datetime_offset: z.iso.datetime({ offset: true }),
  template: z.templateLiteral([small, "px"]),
  number: z.number(),
  positive: z.number().positive().lt(10),
  int: z.int(),
  int32: z.int32(),
  float32: z.float32(),
  float64: z.float64(),
  multiple: z.int().multipleOf(5),
  cents: z.number().min(0).max(100).multipleOf(0.25),
  nullable: word.nullable(),
  nullish: small.nullish(),
  with_default: word.default("none").describe("Anything"),
  literal: z.literal(["a", 1, true]),
  enum: z.enum(["low", "high"]),
  array: z.array(small).min(1).max(3),
  tuple: z.tuple([word, small]),
  tuple_rest: z.tuple([word], z.boolean()),
  union: z.union([word, small]),
  xor: z.xor([word, small]),
  discriminated: z.discriminatedUnion("kind", [
    z.object({ kind: z.literal("cat"), lives: small }),
    z.object({ kind: z.literal("dog"), name: word }),
  ]),
  intersection: z.intersection(z.looseObject({ a: small }), z.looseObject({ b: word })),
  record: z.record(z.string(), small),
  record_of_enum: z.record(z.enum(["a", "b"]), small),
  partial_record: z.partialRecord(z.enum(["a", "b"]), small),
  record_of_regex: z.record(z.string().regex(/^[a-c]{2}$/), small),
  record_of_length: z.record(z.string().min(1).max(3), small),
  catchall: z.object({ a: small }).catchall(z.boolean()),
  unknown: z.unknown(),
  never: z.never().optional(),
  json: z.json(),
  readonly: z.array(word).max(2).readonly(),
  recursive: Tree,
  shared: z.object({ from: Point, to: Point }),
};

const lines = [];
const add = (name, schema) => lines.push(`${JSON.stringify(name)}: ${JSON.stringify(schema)}`);
for (const [name, field] of Object.entries(fields)) {
  add(name, z.toJSONSchema(z.object({ value: field })));
}
// MCP's TypeScript server asks for this.
for (const name of ["tuple", "record", "recursive", "discriminated", "with_default"]) {
  add(`${name}_draft7`, z.toJSONSchema(z.object({ value: fields[name] }), { target: "draft-7", io: "input" }));
}
add("recursive_root", z.toJSONSchema(Tree));
console.log(`{\n${lines.join(",\n")}\n}`);
