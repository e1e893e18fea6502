//! Following nodes.

use std::sync::Arc;

use foldhash::HashSet;
use muster_model::guest::{self, Change};

use super::Cluster;
use crate::events::{Event, Level};
use crate::facts::ObjectId;
use crate::states::{Machine, NodeState, NodeStep};
use crate::watch::Update;
use crate::{objects, rules, volumes};

pub(super) struct Node {
    pub(super) object: objects::Node,
    state: NodeState,
    /// Changes with whatever puts a placement that is not yet bound in doubt.
    pub(super) revision: u64,
}

impl Cluster {
    pub(crate) fn take_nodes(&mut self, update: Update<objects::Node>) {
        match update {
            Update::Changed(node) => self.put_node(node),
            Update::Deleted(node) => self.remove_node(&node.metadata.name),
            Update::Listed(all) => {
                let names: HashSet<_> = all.iter().map(|it| it.metadata.name.as_str()).collect();
                let gone = self.nodes.keys().filter(|it| !names.contains(&***it));
                for name in gone.cloned().collect::<Vec<_>>() {
                    self.remove_node(&name);
                }
                all.into_iter().for_each(|node| self.put_node(node));
            }
        }
        self.give_up_misplaced_volumes();
    }

    pub(crate) fn take_csi_nodes(&mut self, update: Update<volumes::CsiNode>) {
        let changed = self.volumes.take_csi_nodes(update);
        self.dirty.nodes.extend(changed.into_iter().map(Arc::from));
    }

    fn put_node(&mut self, mut object: objects::Node) {
        object.metadata.annotations.clear();
        let (name, fresh) = (Arc::from(object.metadata.name.as_str()), self.number());
        let (state, revision) = match self.nodes.get(&name) {
            Some(old) if old.object.metadata.uid == object.metadata.uid => {
                if (&old.object.spec, &old.object.status) != (&object.spec, &object.status) {
                    (old.state, fresh)
                } else if old.object.metadata.labels != object.metadata.labels {
                    (old.state, old.revision)
                } else {
                    return;
                }
            }
            _ if self.is_recovered => (NodeState::New, fresh),
            _ => (NodeState::Recovering, fresh),
        };
        let node = Node {
            object,
            state,
            revision,
        };
        self.nodes.insert(Arc::clone(&name), node);
        self.dirty.nodes.insert(name);
    }

    fn remove_node(&mut self, name: &str) {
        if let Some((name, node)) = self.nodes.remove_entry(name)
            && self.is_recovered
        {
            let event = event(&node, "NodeDeleted", "is no longer offered to pods");
            self.events.push(event);
            self.changes.push(Change::NodeGone(name));
        }
    }

    pub(super) fn tell_node(&mut self, name: &Arc<str>) {
        let Some(node) = self.nodes.get_mut(name) else {
            return;
        };
        if node.state == NodeState::New {
            (self.events).push(event(node, "NodeAccepted", "is offered to pods"));
        }
        node.state.take(match node.object.spec.unschedulable {
            true => NodeStep::Cordon,
            false => NodeStep::Enable,
        });
        let traits = rules::traits(&node.object, self.volumes.attach_limits(name));
        self.changes.push(Change::Node(Box::new(guest::Node {
            name: name.clone(),
            allocatable: (&node.object.status.allocatable).into(),
            traits: Arc::new(traits),
        })));
    }
}

fn event(node: &Node, reason: &'static str, what: &str) -> Event {
    let meta = &node.object.metadata;
    let object = Arc::new(ObjectId {
        namespace: Arc::default(),
        name: meta.name.as_str().into(),
        uid: meta.uid.as_str().into(),
    });
    let message = format!("Node {} {what}", meta.name);
    Event::new(("Node", object), Level::Normal, reason, message)
}
