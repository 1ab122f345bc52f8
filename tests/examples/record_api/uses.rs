//! Generates, for each kind of item, Rust that compiles only while the item is unchanged.

use serde_json::Value;

use crate::syntax::{Generics, Syntax, enclose};
use crate::{item, list, text, variant};

/// The compiler implements these traits, and stable Rust cannot name them.
const UNSTABLE: [&str; 3] = ["Freeze", "UnsafeUnpin", "StructuralPartialEq"];

pub(crate) fn of(syntax: &Syntax, it: &Value) -> Vec<String> {
    let (kind, inner) = variant(&it["inner"]);
    if kind == "impl" {
        return of_impl(syntax, inner).unwrap_or_default();
    }
    let Some(path) = syntax.exports.exported(syntax.docs, &it["id"]) else { return Vec::new() };
    let lines = match kind {
        "module" => Some(Vec::new()),
        "function" | "constant" => Some(member(syntax, &path, &Generics::default(), it)),
        "struct" | "enum" | "trait" => {
            let has_only_methods = inner["kind"]["plain"]["has_stripped_fields"] == true
                && list(&inner["kind"]["plain"]["fields"]).is_empty();
            assert!(
                has_only_methods || list(&inner["generics"]["params"]).is_empty(),
                "{path} is generic"
            );
            let syntax = Syntax { this: path.clone(), ..syntax.clone() };
            match kind {
                "struct" => fields(&syntax, &path, it),
                "enum" => of_enum(&syntax, it),
                _ => of_trait(&syntax, inner),
            }
        }
        _ => unimplemented!("{path}, which is a {kind}"),
    };
    lines.unwrap_or_else(|| panic!("{path} names an internal item"))
}

/// Generates a function that compiles only if `value` has exactly the type `output`. The value is
/// put in a tuple, because Rust does not coerce it there.
fn exactly(generics: &Generics, inputs: &str, output: &str, value: &str) -> String {
    let (parameters, clause) = (generics.parameters(), generics.clause());
    format!("fn f{parameters}({inputs}) -> ({output},){clause} {{ let it = ({value},); it }}")
}

/// Generates a function that compiles only if `ty` satisfies `bound`.
fn implements(generics: &Generics, ty: &str, bound: &str) -> String {
    let generics = generics.and(&Generics { lifetimes: vec!["'r".into()], ..Generics::default() });
    let (parameters, clause) = (generics.parameters(), generics.clause());
    format!("fn f{parameters}(it: &'r {ty}) -> &'r (impl ?Sized + {bound}){clause} {{ it }}")
}

fn of_impl(syntax: &Syntax, block: &Value) -> Option<Vec<String>> {
    if !block["blanket_impl"].is_null() || block["is_negative"] == true {
        return None;
    }
    let this = Syntax { elided: "'static", ..syntax.clone() }.of_type(&block["for"])?;
    let syntax = Syntax { this, ..syntax.clone() };
    let (this, generics) = (&syntax.this, syntax.generics(&block["generics"])?);
    let members = list(&block["items"]).iter().map(|id| item(syntax.docs, id));
    if block["trait"].is_null() {
        let path = |it: &Value| format!("<{this}>::{}", text(&it["name"]));
        return Some(members.flat_map(|it| member(&syntax, &path(it), &generics, it)).collect());
    }
    let types = members.filter(|it| it["inner"]["assoc_type"].is_object()).map(|it| {
        let ty = syntax.of_type(&it["inner"]["assoc_type"]["type"])?;
        Some(format!("{} = {ty}", text(&it["name"])))
    });
    let bound = syntax.path(&block["trait"], types.collect::<Option<_>>()?)?;
    let is_stable = UNSTABLE.iter().all(|name| !bound.ends_with(name));
    is_stable.then(|| vec![implements(&generics, this, &bound)])
}

/// Generates the uses of a function or a constant, which may be free or belong to a type or a
/// trait.
fn member(syntax: &Syntax, path: &str, outer: &Generics, it: &Value) -> Vec<String> {
    let lines = match variant(&it["inner"]) {
        ("function", function) => calls(syntax, path, outer, function),
        ("constant" | "assoc_const", constant) => Syntax { elided: "'static", ..syntax.clone() }
            .of_type(&constant["type"])
            .map(|ty| vec![format!("const {}", exactly(outer, "", &ty, path))]),
        (kind, _) => unimplemented!("{path}, which is a {kind}"),
    };
    lines.unwrap_or_else(|| panic!("{path} names an internal item"))
}

fn calls(syntax: &Syntax, path: &str, outer: &Generics, function: &Value) -> Option<Vec<String>> {
    assert_eq!(function["header"]["is_unsafe"], false, "{path} is unsafe");
    let mut lines = vec![call(syntax, path, outer, function)?];
    if function["header"]["is_async"] == true {
        // An embedder may spawn the future, if what it passes in allows that.
        let syntax = Syntax { more_bounds: &["Send", "Sync"], ..syntax.clone() };
        lines.push(call(&syntax, path, outer, function)?);
    }
    Some(lines)
}

fn call(syntax: &Syntax, path: &str, outer: &Generics, function: &Value) -> Option<String> {
    let (own, inputs) = (syntax.generics(&function["generics"])?, list(&function["sig"]["inputs"]));
    let mut generics = outer.and(&own);
    // The result may borrow from `&self`. Elision infers that only in a method, so the generated
    // free function needs a named lifetime.
    let mut of_self = Syntax { more_bounds: &[], ..syntax.clone() };
    if let Some(receiver) = inputs.first().filter(|it| it[0] == "self")
        && let Some(reference) = receiver[1].get("borrowed_ref")
    {
        of_self.elided = reference["lifetime"].as_str().unwrap_or_else(|| {
            generics.lifetimes.push("'s".into());
            "'s"
        });
    }
    let names: Vec<_> = (0..inputs.len()).map(|n| format!("a{n}")).collect();
    let inputs = names.iter().zip(inputs).map(|(name, input)| {
        let syntax = if input[0] == "self" { &of_self } else { syntax };
        Some(format!("{name}: {}", syntax.of_type(&input[1])?))
    });
    let inputs = inputs.collect::<Option<Vec<_>>>()?.join(", ");
    let mut output = of_self.output(&function["sig"]["output"])?;
    if function["header"]["is_async"] == true {
        let send = if syntax.more_bounds.is_empty() { "" } else { " + Send" };
        output = format!("impl Future<Output = {output}>{send}");
    }
    let value = format!("{path}{}({})", enclose("::<", &own.types, ">"), names.join(", "));
    let constness = if function["header"]["is_const"] == true { "const " } else { "" };
    Some(format!("{constness}{}", exactly(&generics, &inputs, &output, &value)))
}

fn is_exhaustive(it: &Value) -> bool {
    !list(&it["attrs"]).iter().any(|it| it == "non_exhaustive")
}

/// Generates code that reads each public field of a struct or a variant, and that constructs it if
/// an embedder can.
fn fields(syntax: &Syntax, path: &str, it: &Value) -> Option<Vec<String>> {
    let (form, content) = variant(&variant(&it["inner"]).1["kind"]);
    let ids = list(content.get("fields").unwrap_or(content));
    let (this, none) = (&syntax.this, Generics::default());
    let (mut lines, mut inputs, mut values) = (Vec::new(), Vec::new(), Vec::new());
    for (n, id) in ids.iter().enumerate().filter(|(_, id)| !id.is_null()) {
        let field = item(syntax.docs, id);
        let (name, ty) = (text(&field["name"]), syntax.of_type(&field["inner"]["struct_field"])?);
        let value =
            format!("match it {{ {path} {{ {name}: field, .. }} => field, _ => panic!() }}");
        lines.push(exactly(&none, &format!("it: &{this}"), &format!("&{ty}"), &value));
        inputs.push(format!("a{n}: {ty}"));
        values.push(if form == "tuple" { format!("a{n}") } else { format!("{name}: a{n}") });
    }
    if is_exhaustive(it) && values.len() == ids.len() && content["has_stripped_fields"] != true {
        let value = match (form, content) {
            (_, Value::Null) => path.into(),
            ("tuple", _) => format!("{path}({})", values.join(", ")),
            _ => format!("{path} {{ {} }}", values.join(", ")),
        };
        lines.push(exactly(&none, &inputs.join(", "), this, &value));
    }
    Some(lines)
}

fn of_enum(syntax: &Syntax, it: &Value) -> Option<Vec<String>> {
    let (this, inner) = (&syntax.this, &it["inner"]["enum"]);
    let (mut lines, mut arms) = (Vec::new(), Vec::new());
    for case in list(&inner["variants"]).iter().map(|id| item(syntax.docs, id)) {
        let path = format!("{this}::{}", text(&case["name"]));
        lines.extend(fields(syntax, &path, case)?);
        arms.push(format!("{path} {{ .. }}"));
    }
    arms.extend((!is_exhaustive(it) || inner["has_stripped_variants"] == true).then(|| "_".into()));
    lines.push(format!("fn f(it: {this}) {{ match it {{ {} => () }} }}", arms.join(" | ")));
    Some(lines)
}

fn of_trait(syntax: &Syntax, it: &Value) -> Option<Vec<String>> {
    let name = &syntax.this;
    let any = Generics {
        types: vec!["This".into()],
        predicates: vec![format!("This: ?Sized + {name}")],
        ..Generics::default()
    };
    let supertraits: Vec<_> = list(&it["bounds"]).iter().map(|it| syntax.bound(it)).collect();
    let mut lines: Vec<_> =
        supertraits.iter().flatten().map(|bound| implements(&any, "This", bound)).collect();
    if it["is_dyn_compatible"] == true {
        lines.push(format!("fn f(_: &dyn {name}) {{}}"));
    }
    let methods: Vec<_> = list(&it["items"]).iter().map(|id| item(syntax.docs, id)).collect();
    let caller = Syntax { this: "This".into(), ..syntax.clone() };
    for method in &methods {
        let path = format!("<This as {name}>::{}", text(&method["name"]));
        lines.extend(member(&caller, &path, &any, method));
    }
    // An internal supertrait keeps embedders from implementing it.
    if supertraits.iter().all(Option::is_some) {
        let is_required = |it: &&Value| it["inner"]["function"]["has_body"] == false;
        let required: Vec<_> = methods.iter().copied().filter(is_required).collect();
        for methods in [required, methods] {
            let methods = methods.iter().map(|it| definition(syntax, it));
            let methods = methods.collect::<Option<Vec<_>>>()?.join(" ");
            lines.push(format!("struct Own; impl {name} for Own {{ {methods} }}"));
        }
    }
    Some(lines)
}

/// Generates the definition of a trait's method, as an embedder would write it.
fn definition(syntax: &Syntax, method: &Value) -> Option<String> {
    let (function, name) = (&method["inner"]["function"], text(&method["name"]));
    let syntax = Syntax::new(syntax.exports, syntax.docs);
    let input = |it: &Value| {
        Some(format!("{}: {}", if it[0] == "self" { "self" } else { "_" }, syntax.of_type(&it[1])?))
    };
    let inputs = list(&function["sig"]["inputs"]).iter().map(input).collect::<Option<Vec<_>>>()?;
    let (inputs, output) = (inputs.join(", "), syntax.output(&function["sig"]["output"])?);
    let generics = syntax.generics(&function["generics"])?;
    let (parameters, clause) = (generics.parameters(), generics.clause());
    Some(format!("fn {name}{parameters}({inputs}) -> {output}{clause} {{ panic!() }}"))
}
