// Every built-in type of Zod 3 and Zod 4 that has a JSON schema. `builtin_types.py` runs this.
//
// With no argument it prints the schemas by name. With `check` it reads a JSON list of pairs of a
// name and an answer, and prints for each whether Zod accepts it.

import { readFileSync } from "node:fs";
import { zodToJsonSchema } from "zod-to-json-schema";
import { z as z3 } from "zod/v3";
import { z as z4 } from "zod/v4";

function inBoth(z) {
  const [text, number] = [z.string(), z.number()];
  const point = z.object({ x: number, y: number });
  const pet = (kind) => z.object({ kind: z.literal(kind), age: number.int() });
  const tree = z.lazy(() => z.object({ children: z.array(tree).max(2) }));
  return {
    string: text,
    "string min max": text.min(2).max(8),
    "string length": text.length(3),
    regex: text.regex(/^[a-z]{2}-\d{2}$/),
    "regex with escapes": text.regex(/^\/[\w-.]{1,4}\u00e9[^]$/),
    "regex with look-ahead": text.regex(/^(?=.*[A-Z])(?=.*\d)(?!.*\.\.).{4,}$/),
    startsWith: text.startsWith("a-b."),
    endsWith: text.endsWith(":"),
    includes: text.includes(":"),
    "startsWith endsWith": text.startsWith("a").endsWith(":"),
    trim: text.trim(),
    number,
    int: number.int(),
    positive: number.positive(),
    negative: number.negative(),
    nonnegative: number.nonnegative(),
    "gt lt": number.gt(0.5).lt(2),
    multipleOf: number.multipleOf(5),
    safe: number.safe(),
    boolean: z.boolean(),
    null: z.null(),
    any: z.any(),
    unknown: z.unknown(),
    "optional never": z.object({ a: z.never().optional() }),
    literal: z.literal("a"),
    "literal number": z.literal(1.5),
    enum: z.enum(["a", "b"]),
    nativeEnum: z.nativeEnum({ A: 1, B: "b" }),
    optional: z.object({ a: text.optional() }),
    nullable: text.nullable(),
    nullish: z.object({ a: number.nullish() }),
    default: z.object({ a: number.default(1) }),
    catch: number.catch(1),
    readonly: point.readonly(),
    brand: text.brand("Name"),
    describe: text.describe("A name"),
    pipe: text.pipe(text.max(4)),
    array: z.array(number),
    nonempty: z.array(number).nonempty(),
    "array length": z.array(z.boolean()).length(2),
    tuple: z.tuple([text, number]),
    "tuple rest": z.tuple([text]).rest(number),
    object: point,
    strict: point.strict(),
    passthrough: point.passthrough(),
    catchall: point.catchall(z.boolean()),
    partial: point.partial(),
    keyof: point.keyof(),
    "shared object": z.object({ from: point, to: point }),
    record: z.record(text, number),
    "record of enum": z.record(z.enum(["a", "b"]), number),
    "record of pattern": z.record(text.regex(/^k\d$/), number),
    "record of length": z.record(text.min(2).max(4), number),
    "record of uuid": z.record(text.uuid(), number),
    union: z.union([text, number]),
    "union of objects": z.union([point, pet("cat")]),
    discriminatedUnion: z.discriminatedUnion("kind", [pet("cat"), pet("dog")]),
    intersection: z.intersection(point, pet("cat")),
    lazy: tree,
  };
}

const named = (names, make) => Object.fromEntries(names.split(" ").map((name) => [name, make(name)]));

const three = {
  ...inBoth(z3),
  ...named(
    "email url emoji uuid nanoid cuid cuid2 ulid base64 base64url jwt datetime date time duration ip",
    (name) => z3.string()[name](),
  ),
  "datetime offset": z3.string().datetime({ offset: true }),
  ipv4: z3.string().ip({ version: "v4" }),
  ipv6: z3.string().ip({ version: "v6" }),
  // Without a version, the schema asks for both at once, and so allows nothing.
  cidrv4: z3.string().cidr({ version: "v4" }),
  cidrv6: z3.string().cidr({ version: "v6" }),
  bigint: z3.bigint(),
  Date: z3.date(),
  set: z3.set(z3.number()),
  map: z3.map(z3.string(), z3.number()),
  promise: z3.promise(z3.string()),
  "optional undefined": z3.object({ a: z3.undefined() }),
  "optional nan": z3.object({ a: z3.nan().optional() }),
  "optional item": z3.array(z3.string().optional()),
  transform: z3.string().transform((text) => text.length),
};

const four = {
  ...inBoth(z4),
  ...named(
    "email guid uuid uuidv4 uuidv6 uuidv7 url httpUrl hostname emoji nanoid cuid cuid2 ulid xid ksuid ipv4 ipv6 " +
      "mac cidrv4 cidrv6 base64 base64url hex e164 jwt int32 uint32 float32 float64 json file creditCard currencyCode iban",
    (name) => z4[name](),
  ),
  ...named("datetime date time duration", (name) => z4.iso[name]()),
  "datetime offset": z4.iso.datetime({ offset: true }),
  "datetime local": z4.iso.datetime({ local: true }),
  hash: z4.hash("md5"),
  lowercase: z4.string().lowercase(),
  uppercase: z4.string().uppercase(),
  literals: z4.literal(["a", 1, null]),
  templateLiteral: z4.templateLiteral([z4.number(), z4.enum(["px", "em"])]),
  stringbool: z4.stringbool(),
  partialRecord: z4.partialRecord(z4.enum(["a", "b"]), z4.number()),
  looseRecord: z4.looseRecord(z4.string().regex(/^k\d$/), z4.number()),
  "record of number": z4.record(z4.int(), z4.boolean()),
  "record of email": z4.record(z4.email(), z4.boolean()),
  "record of datetime": z4.record(z4.iso.datetime(), z4.boolean()),
  exactOptional: z4.object({ a: z4.string().exactOptional() }),
  xor: z4.xor([z4.string(), z4.number()]),
  "xor of objects": z4.xor([z4.object({ a: z4.int() }), z4.object({ b: z4.int() })]),
  prefault: z4.object({ a: z4.number().prefault(1) }),
  nonoptional: z4.string().optional().nonoptional(),
  meta: z4.object({ a: z4.string().meta({ id: "Name", deprecated: true }) }),
};

// Each is a member of an object, as it would be in a request.
const types = new Map([
  ...Object.entries(three).map(([name, type]) => [`zod3 ${name}`, z3.object({ value: type })]),
  ...Object.entries(four).map(([name, type]) => [`zod4 ${name}`, z4.object({ value: type })]),
]);
const schemaOf = (name, type) => (name.startsWith("zod3") ? zodToJsonSchema(type) : z4.toJSONSchema(type));

if (process.argv[2] === "check") {
  const answers = JSON.parse(readFileSync(0, "utf8"));
  const results = await Promise.all(answers.map(([name, text]) => types.get(name).safeParseAsync(JSON.parse(text))));
  console.log(JSON.stringify(results.map((result) => result.success)));
} else {
  console.log(JSON.stringify(Object.fromEntries([...types].map(([name, type]) => [name, schemaOf(name, type)]))));
}
