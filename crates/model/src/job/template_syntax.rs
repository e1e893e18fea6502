//! A `template` block's text as a tree, for those who check it and those who render it.

use std::collections::BTreeSet;

use gotmpl::parse::{Expr, ListNode, Node, Parser, PipeNode};

use super::Template;

/// Functions that read a system which muster does not talk to, and the name of that system.
const FOREIGN_FUNCTIONS: [(&str, &[&str]); 4] = [
    (
        "Consul's key/value store",
        &[
            "key",
            "keyExists",
            "keyOrDefault",
            "ls",
            "safeLs",
            "tree",
            "safeTree",
        ],
    ),
    ("Consul Connect", &["connect", "caLeaf", "caRoots"]),
    (
        "Consul's catalogue of nodes",
        &[
            "node",
            "nodes",
            "datacenters",
            "peerings",
            "partitions",
            "exportedServices",
        ],
    ),
    ("Vault", &["secret", "secrets", "pkiCert"]),
];

/// The system that a template function reads, if muster does not have it.
pub fn foreign_system(function: &str) -> Option<&'static str> {
    let mut systems = FOREIGN_FUNCTIONS.iter();
    systems.find_map(|(system, names)| names.contains(&function).then_some(*system))
}

/// The text itself under the empty name, then each `define`.
pub struct TemplateTrees(pub Vec<(String, ListNode)>);

impl Template {
    /// `text` is the block's `data`, or what its `source` holds.
    pub fn parse(&self, text: &str) -> Result<TemplateTrees, String> {
        let or = |given, usual| if given == "" { usual } else { given };
        let (left, right) = (
            or(self.left_delimiter(), "{{"),
            or(self.right_delimiter(), "}}"),
        );
        let parsed = Parser::new(text, left, right).and_then(Parser::parse);
        let (main, defines) = parsed.map_err(|error| error.to_string())?;
        let defines = defines.into_iter().map(|it| (it.name.to_string(), it.body));
        Ok(TemplateTrees(
            [(String::new(), main)].into_iter().chain(defines).collect(),
        ))
    }
}

impl TemplateTrees {
    /// The names of the functions that are called anywhere.
    pub fn functions(&self) -> BTreeSet<&str> {
        let mut names = BTreeSet::new();
        self.0
            .iter()
            .for_each(|(_, list)| in_list(list, &mut names));
        names
    }
}

fn in_list<'a>(list: &'a ListNode, names: &mut BTreeSet<&'a str>) {
    for node in &list.nodes {
        match node {
            Node::Action(action) => in_pipe(&action.pipe, names),
            Node::If(branch) | Node::Range(branch) | Node::With(branch) => {
                in_pipe(&branch.pipe, names);
                in_list(&branch.body, names);
                branch
                    .else_body
                    .iter()
                    .for_each(|list| in_list(list, names));
            }
            Node::Template(call) => call.pipe.iter().for_each(|pipe| in_pipe(pipe, names)),
            Node::List(list) => in_list(list, names),
            Node::Text(_) | Node::Define(_) | Node::Break(_) | Node::Continue(_) => {}
        }
    }
}

fn in_pipe<'a>(pipe: &'a PipeNode, names: &mut BTreeSet<&'a str>) {
    for mut expression in pipe.commands.iter().flat_map(|command| &command.args) {
        while let Expr::Chain(_, inner, _) = expression {
            expression = inner;
        }
        match expression {
            Expr::Identifier(_, name) => drop(names.insert(name.as_str())),
            Expr::Pipe(_, pipe) => in_pipe(pipe, names),
            _ => {}
        }
    }
}
